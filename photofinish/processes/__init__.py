"""Isolation: a fork server that has imported the libraries, and the workers that it forks."""
