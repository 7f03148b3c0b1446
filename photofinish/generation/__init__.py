"""The text generation scenario."""
