"""How a row is measured, whatever the scenario."""
