"""The view of each scenario, in a file of its own. `report.views` holds the table of them."""
