"""Step times for a GPU that is not at hand, learned from operators that were timed on it."""
