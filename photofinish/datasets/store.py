"""Preprocessed examples on disk, read a batch at a time so that no worker holds the dataset."""

import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from photofinish.datasets.images import decoded
from photofinish.errors import InputError, one_line
from photofinish.interfaces import Inputs
from photofinish.storage.cache import digest

CHUNK = 16


@dataclass(frozen=True)
class Store:
    """A folder of preprocessed examples, with one binary file for each input.

    `fields` has each named input's dtype and its shape for one example. `unreadable` maps the
    position of each item that was left out to the cause.
    """

    folder: Path
    fields: dict[str, tuple[str, tuple[int, ...]]]
    count: int
    digest: str
    unreadable: dict[int, str]

    @property
    def example_bytes(self) -> int:
        fields = self.fields.values()
        return sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in fields)

    def read(self, start: int, size: int) -> dict[str, np.ndarray]:
        """Read `size` examples from `start`, and wrap around to the first after the last."""
        batch = {}
        for index, (name, (dtype, shape)) in enumerate(self.fields.items()):
            batch[name] = array = np.empty((size, *shape), dtype)
            example_bytes = array.itemsize * math.prod(shape)
            with (self.folder / f"{index}.bin").open("rb") as file:
                file.seek(start % self.count * example_bytes)
                left = array.reshape(-1).view(np.uint8)
                while len(left):
                    if not (got := file.readinto(left.data)):
                        raise OSError(f"{file.name} has been cut short")
                    left = left[got:]
                    file.seek(0)
        return batch


def write_store(
    folder: Path,
    items: Iterable[Any],
    preprocess: Callable[[Sequence[Any]], Inputs],
    exclude: Collection[str] = (),
    exact: bool = False,
) -> tuple[Store, list[str]]:
    """Preprocess the items into a new store, and return it with each example's hash.

    Examples whose hash is in `exclude` are left out.
    """
    folder.mkdir()
    fields: dict[str, tuple[str, tuple[int, ...]]] = {}
    hashes = []
    unreadable: dict[int, str] = {}
    left = readable(items, unreadable)
    while chunk := list(itertools.islice(left, CHUNK)):
        arrays = preprocessed(chunk, preprocess, exact)
        found = {name: (str(array.dtype), array.shape[1:]) for name, array in arrays.items()}
        fields = fields or found
        if found != fields or any(len(array) != len(chunk) for array in arrays.values()):
            raise InputError(
                "the model's preprocess must give one row per item, always of one shape; "
                "resize or pad to a fixed size"
            )
        for position in range(len(chunk)):
            parts = [arrays[name][position].tobytes() for name in fields]
            if (own := hashlib.sha256(b"".join(parts)).hexdigest()) not in exclude:
                hashes.append(own)
                for index, part in enumerate(parts):
                    with (folder / f"{index}.bin").open("ab") as file:
                        file.write(part)
    return Store(folder, fields, len(hashes), digest(hashes), unreadable), hashes


def readable(items: Iterable[Any], faults: dict[int, str]) -> Iterator[Any]:
    """Yield the items with image files decoded, and record those that fail in `faults`."""
    for position, item in enumerate(items):
        try:
            yield decoded(item)
        except InputError as error:
            faults[position] = str(error)


def preprocessed(
    items: Sequence[Any], preprocess: Callable[[Sequence[Any]], Inputs], exact: bool = False
) -> dict[str, np.ndarray]:
    """Return a batch as backends get it, with floats in FP32. An `exact` batch keeps float64."""
    if exact:
        preprocess = getattr(preprocess, "in_given_types", preprocess)
    try:
        arrays = {name: as_array(each) for name, each in preprocess(items).items()}
    except Exception as error:
        raise InputError(
            f"the model's preprocess failed ({one_line(error)}); it must turn a list of items "
            "into a dictionary of tensors, and --verbose shows where it failed"
        ) from error
    return {
        name: each.astype(np.float32) if each.dtype == np.float64 and not exact else each
        for name, each in arrays.items()
    }


def as_array(value: Any) -> np.ndarray:
    """Convert a tensor or array to NumPy without loss. Floats of fewer than 32 bits become FP32."""
    # The parent process loads this module, and must not import PyTorch.
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float16 else array
