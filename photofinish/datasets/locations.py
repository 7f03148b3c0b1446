"""Tells whether a data option names a path or a public dataset. It imports no library."""

from pathlib import Path

from photofinish.errors import InputError
from photofinish.interfaces import Task

# The public datasets that can be given by name, and the task of each.
DOWNLOADS: dict[str, Task] = {"imagenette": "image", "imdb": "text"}


def path_of(given: str) -> Path:
    return Path(given).expanduser().absolute()


def download_of(given: str) -> str | None:
    """Return the name of the public dataset that is meant. A local path of that name wins."""
    return given.lower() if given.lower() in DOWNLOADS and not path_of(given).exists() else None


def check_exists(data: str) -> None:
    """Refuse a data option that names neither a path nor a public dataset. Nothing is read."""
    if not path_of(data).exists() and not download_of(data):
        raise InputError(
            f"there is no file or folder {data}; give a folder, a table, an .npz file, "
            f"or one of {', '.join(DOWNLOADS)}"
        )
