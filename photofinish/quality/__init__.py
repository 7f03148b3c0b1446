"""The output check, and the metrics that score a row's answers."""
