"""The copy-out after an all-gather: from one flat buffer to a tensor for each parameter."""
