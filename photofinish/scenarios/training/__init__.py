"""The scenario of `photofinish train`: one training step."""
