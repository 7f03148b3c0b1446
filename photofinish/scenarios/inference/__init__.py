"""The scenario of `photofinish run`: one forward pass over a batch."""
