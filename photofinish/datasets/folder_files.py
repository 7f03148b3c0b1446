"""Lists the files in a data folder, without those that systems and editors leave there."""

import os
from collections.abc import Iterator
from pathlib import Path

from photofinish.datasets import images
from photofinish.errors import InputError

SUFFIXES = {"image": images.SUFFIXES, "text": {".txt"}}
HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")
DESCRIPTIONS = {"readme.txt", "license.txt", "classes.txt", "labels.txt"}


def is_example(file: Path) -> bool:
    """Return whether a file is an image or a text, and not a description of the data."""
    known = any(file.suffix.lower() in suffixes for suffixes in SUFFIXES.values())
    return known and file.name.lower() not in DESCRIPTIONS


def children(root: Path) -> list[Path]:
    return sorted(each for each in root.iterdir() if not each.name.startswith(HIDDEN))


def subfolders(root: Path) -> list[Path]:
    return [each for each in children(root) if each.is_dir()]


def files_under(root: Path) -> Iterator[Path]:
    """Yield every file in the tree. Links to folders are followed, unless they lead back up."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot list {error.filename} ({error.strerror}); make it readable")

    for name, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        above = {each.resolve() for each in (Path(name), *Path(name).parents)}
        visible = (each for each in folders if not each.startswith(HIDDEN))
        folders[:] = [each for each in visible if Path(name, each).resolve() not in above]
        yield from (Path(name, each) for each in files if not each.startswith(HIDDEN))
