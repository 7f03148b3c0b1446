"""Calibration, and the layers that compute in 8 bits."""
