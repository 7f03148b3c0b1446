"""Reports, picks and comparisons, made from result files alone. Nothing here imports torch."""
