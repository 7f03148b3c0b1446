"""Where photofinish reads and writes when it is not told."""

import os
from pathlib import Path


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PHOTOFINISH_CACHE") or base / "photofinish").absolute()


def data_folder() -> Path:
    return _home() / "data"


def results_folder() -> Path:
    return _home() / "results"


def shortest(path: Path) -> Path:
    """The path as a user would type it from the current folder."""
    path = path.absolute()
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _home() -> Path:
    return Path(os.environ.get("PHOTOFINISH_HOME") or ".").absolute()
