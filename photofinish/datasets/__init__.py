"""Reads a user's data files, and stores them on disk as preprocessed examples."""
