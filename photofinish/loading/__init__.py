"""Turns MODEL and `--data` into a module with examples, for every scenario."""
