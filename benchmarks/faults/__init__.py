"""Runs that go wrong on purpose: `python -m benchmarks.faults`."""
