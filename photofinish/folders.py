"""Where photofinish reads and writes when it is not told, and how it replaces a file."""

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


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.tmp")


def write_whole(path: Path, content: bytes) -> None:
    """Whatever happens, the file holds all of its old content or all of the new."""
    draft = draft_of(path := path.resolve())
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _home() -> Path:
    return Path(os.environ.get("PHOTOFINISH_HOME") or ".").absolute()
