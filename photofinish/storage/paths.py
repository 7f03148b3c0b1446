"""The default folders that photofinish reads and writes, and atomic replacement of a file."""

import os
from pathlib import Path

from photofinish.errors import InputError


def cache_folder() -> Path:
    if given := os.environ.get("PHOTOFINISH_CACHE"):
        return Path(given).absolute()
    if base := os.environ.get("XDG_CACHE_HOME"):
        return Path(base, "photofinish").absolute()
    try:
        return Path.home() / ".cache/photofinish"
    except RuntimeError:
        raise InputError(
            "this user has no home folder to keep the cache in; set PHOTOFINISH_CACHE or HOME"
        ) from None


def home_for_libraries() -> Path:
    """Return the user's home folder, or a folder in the cache for a user who has none.

    Without one, libraries fail on import or download into a folder that is literally named `~`.
    """
    try:
        return Path.home()
    except RuntimeError:
        return cache_folder() / "home"


def gpus_folder() -> Path:
    """Return the folder of the GPUs that the user has measured. Unlike the cache, it is to keep."""
    base = os.environ.get("XDG_DATA_HOME") or home_for_libraries() / ".local/share"
    return Path(base, "photofinish/gpus").absolute()


def data_folder() -> Path:
    return _home() / "data"


def results_folder() -> Path:
    return _home() / "results"


def shortest(path: Path) -> Path:
    """Return the path as a user would type it from the current folder."""
    path = path.absolute()
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def draft_of(path: Path) -> Path:
    """Return the path of a file's draft.

    Its name includes "photofinish", because drafts are overwritten and removed.
    """
    return path.with_name(f".{path.name}.photofinish-draft")


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file atomically, so that it holds all of its old content or all of the new."""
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
