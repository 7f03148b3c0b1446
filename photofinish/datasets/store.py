"""Preprocessed examples on disk, read a batch at a time so that no worker holds the dataset."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from photofinish.datasets.free_shapes import (
    Example,
    FreeShape,
    Size,
    collate,
    padded_size,
    size_of,
    unbatched,
)
from photofinish.datasets.images import decoded
from photofinish.errors import InputError, one_line
from photofinish.interfaces import Inputs
from photofinish.storage.cache import digest

CHUNK = 16
# This gives each item's examples, of which a long text may have several, or why it has none.
Encode = Callable[[Sequence[Any]], Sequence[list[Example] | str]]


@dataclass(frozen=True)
class Store:
    """A folder of preprocessed examples, with one binary file for each input.

    `fields` has each named input's dtype and its shape for one example. `unreadable` maps the
    position of each item that was left out to the cause, and `windows` counts the examples of each
    other item. If the shape is `free`, `sizes` has each example's own, and `fields` the largest.
    """

    folder: Path
    fields: dict[str, tuple[str, tuple[int, ...]]]
    count: int
    digest: str
    unreadable: dict[int, str]
    windows: list[int] = field(default_factory=list)
    free: FreeShape | None = None
    sizes: list[Size] = field(default_factory=list)

    @property
    def largest(self) -> Size:
        """The size that the free axes have in `fields`."""
        _, shape = next(iter(self.fields.values()))
        return shape[-len(self.free.axes) :] if self.free else ()

    @property
    def example_bytes(self) -> int:
        fields = self.fields.values()
        return sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in fields)

    def read(self, start: int, size: int, buckets: Sequence[Size] = ()) -> dict[str, np.ndarray]:
        """Read `size` examples from `start`, and wrap around to the first after the last."""
        if self.free:
            return self.take([index % self.count for index in range(start, start + size)], buckets)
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

    def take(self, indices: Sequence[int], buckets: Sequence[Size] = ()) -> dict[str, np.ndarray]:
        """Read examples of a free shape, padded to the first bucket that holds them, if any."""
        size = padded_size([self.sizes[index] for index in indices], buckets)
        return collate(list(map(self.example, indices)), size, self.free.fill if self.free else {})

    def example(self, index: int) -> Example:
        """Read one example, without any padding."""
        if not self.free:
            return unbatched(self.read(index, 1), trim=False)[0]
        size, found = self.sizes[index], {}
        for number, (name, (dtype, shape)) in enumerate(self.fields.items()):
            leading = shape[: -len(size)]
            offset = self._starts[index] * math.prod(leading) * np.dtype(dtype).itemsize
            count = math.prod((*leading, *size))
            values = np.fromfile(self.folder / f"{number}.bin", dtype, count, offset=offset)
            found[name] = values.reshape(*leading, *size)
        return found

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(math.prod, self.sizes))]


def write_store(
    folder: Path,
    items: Iterable[Any],
    preprocess: Callable[[Sequence[Any]], Inputs],
    exact: bool = False,
) -> tuple[Store, list[str]]:
    """Preprocess the items to one shape, and return their store with each example's hash."""
    return write_examples(folder, items, functools.partial(encoded, preprocess, exact=exact))


def write_examples(
    folder: Path,
    items: Iterable[Any],
    encode: Encode,
    free: FreeShape | None = None,
    exclude: Collection[str] = (),
) -> tuple[Store, list[str]]:
    """Encode the items into a new store, and return it with each example's hash.

    Examples whose hash is in `exclude` are left out.
    """
    folder.mkdir()
    fields: dict[str, tuple[str, tuple[int, ...]]] = {}
    hashes, sizes, windows, rank = [], [], [], len(free.axes) if free else 0
    unreadable: dict[int, str] = {}
    for examples in _examples_by_item(items, encode, unreadable):
        windows.append(len(examples))
        for example in examples:
            found = {k: (str(a.dtype), a.shape[: a.ndim - rank]) for k, a in example.items()}
            if found != (fields := fields or found):
                raise _not_one_shape()
            parts = [example[name].tobytes() for name in fields]
            if (own := hashlib.sha256(b"".join(parts)).hexdigest()) not in exclude:
                hashes.append(own)
                sizes.append(size_of(example, rank))
                for index, part in enumerate(parts):
                    with (folder / f"{index}.bin").open("ab") as file:
                        file.write(part)
    largest = padded_size(sizes)
    fields = {name: (dtype, (*shape, *largest)) for name, (dtype, shape) in fields.items()}
    store = Store(
        folder,
        fields,
        len(hashes),
        digest(hashes),
        unreadable,
        windows,
        free,
        sizes if free else [],
    )
    return store, hashes


def encoded(
    preprocess: Callable[[Sequence[Any]], Inputs],
    items: Sequence[Any],
    exact: bool = False,
    trim: bool = False,
) -> list[list[Example]]:
    """Encode items with a model's `preprocess`, which gives one example for each."""
    batch = preprocessed(items, preprocess, exact)
    if any(array.shape[:1] != (len(items),) for array in batch.values()):
        raise _not_one_shape()
    return [[example] for example in unbatched(batch, trim)]


def _not_one_shape() -> InputError:
    return InputError(
        "the model's preprocess must give one row per item, always of one shape; "
        "resize or pad to a fixed size"
    )


def _examples_by_item(
    items: Iterable[Any], encode: Encode, faults: dict[int, str]
) -> Iterator[list[Example]]:
    left = _numbered(items, faults)
    while chunk := dict(itertools.islice(left, CHUNK)):
        for position, found in zip(chunk, encode(list(chunk.values())), strict=True):
            if isinstance(found, str):
                faults[position] = found
            else:
                yield found


def readable(items: Iterable[Any], faults: dict[int, str]) -> Iterator[Any]:
    """Yield the items with image files decoded, and record those that fail in `faults`."""
    return (item for _, item in _numbered(items, faults))


def _numbered(items: Iterable[Any], faults: dict[int, str]) -> Iterator[tuple[int, Any]]:
    for position, item in enumerate(items):
        try:
            yield position, decoded(item)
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
