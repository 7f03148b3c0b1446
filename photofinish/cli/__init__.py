"""The commands, their parser and sweep files."""
