"""Finds the files of a table that is stored as a folder of Parquet or Arrow shards."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from photofinish.datasets.folder_files import files_under, is_example
from photofinish.datasets.splits import SPLITS, preferred_splits
from photofinish.errors import InputError

SUFFIXES = (".parquet", ".arrow")


@dataclass(frozen=True)
class Shards:
    """The files of one split. `note` tells the user which files are read."""

    files: list[Path]
    split: str | None
    note: str


def list_shards(root: Path) -> tuple[Path, ...]:
    """List a folder's shards, of all splits. A folder that holds images or texts has none."""
    shards = []
    for file in files_under(root):
        if is_example(file):
            return ()
        # The `datasets` library keeps the results of `map` beside the shards.
        if file.suffix.lower() in SUFFIXES and not file.name.startswith(("cache-", "_")):
            shards.append(file)
    return tuple(sorted(shards))


def split_shards(root: Path, shards: Sequence[Path], train: bool) -> Shards:
    """Select the shards to calibrate on (`train`) or to score."""
    by_split: dict[str | None, list[Path]] = defaultdict(list)
    for file in shards:
        by_split[_split_of(file.relative_to(root))].append(file)
    split = next(iter(preferred_splits(by_split, train)), None)
    files = sorted(by_split.pop(split))
    folders = sorted({_without_partitions(file.parent) for file in files})
    if len(folders) > 1:
        raise InputError(
            f"{root} holds tables in several folders, such as {folders[0]} and {folders[1]}; "
            "give one of them"
        )
    note = f"Reading {len(files)} file(s) as one table, from {files[0].relative_to(root)} on"
    if others := sorted(file for group in by_split.values() for file in group):
        note += f", and not {len(others)} other(s), such as {others[0].relative_to(root)}"
    return Shards(files, split, f"{note}.")


def _split_of(relative: Path) -> str | None:
    """Return the split that a shard's path names.

    A partition such as `label=train` names a class, not a split.
    """
    parts = (part.lower().removeprefix("split=") for part in reversed(relative.parts))
    words = (word for part in parts if "=" not in part for word in re.findall("[a-z]+", part))
    return next((word for word in words if word in SPLITS), None)


def _without_partitions(folder: Path) -> Path:
    return _without_partitions(folder.parent) if "=" in folder.name else folder
