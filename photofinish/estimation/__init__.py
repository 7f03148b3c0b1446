"""Memory and time of a step, predicted from a run on fake tensors."""
