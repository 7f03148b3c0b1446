"""The inference scenario: one forward pass per call, judged by its outputs and F1."""
