"""Reports and picks, from result files. Nothing here imports torch."""
