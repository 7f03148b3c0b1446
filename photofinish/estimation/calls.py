"""The calls that estimates and preflights make in a worker."""


def preload_modules() -> None:
    """Imports what every worker that traces a step would otherwise import for itself."""
    from photofinish.estimation import row_traces  # noqa: F401
