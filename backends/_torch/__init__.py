"""Helpers for the backends that run a PyTorch module."""
