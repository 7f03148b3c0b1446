"""The machine, its packages and its compiler, and what can run on them."""
