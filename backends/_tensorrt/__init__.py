"""Helpers of the TensorRT backend."""
