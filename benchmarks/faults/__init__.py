"""Runs that go wrong on purpose. Start them with `python -m benchmarks.faults`."""
