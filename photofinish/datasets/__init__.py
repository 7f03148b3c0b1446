"""From a user's files to preprocessed examples on disk."""
