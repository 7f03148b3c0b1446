"""Markdown from result files. Nothing here imports torch."""
