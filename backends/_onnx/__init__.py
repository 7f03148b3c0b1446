"""Helpers for the backends that start from an ONNX graph."""
