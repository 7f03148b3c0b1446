"""How each scenario's rows are told, a file each. `report.views` finds a section's."""
