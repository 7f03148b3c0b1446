"""A run of any scenario, and what is later built again from its rows."""
