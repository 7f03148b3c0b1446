"""Stores a row's outputs for every example on disk, since they may not fit in memory."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class OnDisk:
    """An array in a file, from which a range of rows can be read.

    If the rows differ in size, `shapes` has each one's own. `shape` then holds them all, and rows
    that are read as one array are padded with zeros.
    """

    file: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    shapes: tuple[tuple[int, ...], ...] = ()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        if self.shapes:
            return stacked(self.rows(start, stop), self.shape[1:])
        width = math.prod(self.shape[1:])
        offset = start * width * self.dtype.itemsize
        values = np.fromfile(self.file, self.dtype, (stop - start) * width, offset=offset)
        return values.reshape(stop - start, *self.shape[1:])

    def rows(self, start: int, stop: int) -> list[np.ndarray]:
        """Reads rows that differ in size, each at its own."""
        offset, shapes = self._starts[start] * self.dtype.itemsize, self.shapes[start:stop]
        ends = [0, *itertools.accumulate(map(math.prod, shapes))]
        values = np.fromfile(self.file, self.dtype, ends[-1], offset=offset)
        return [values[a:b].reshape(s) for a, b, s in zip(ends, ends[1:], shapes, strict=False)]

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(math.prod, self.shapes))]


Output = OnDisk | np.ndarray
# One output of some examples: an array, or a list of arrays if their sizes differ.
Rows = np.ndarray | list[np.ndarray]


def rows_of(output: Output, start: int = 0, stop: int | None = None) -> Rows:
    """Reads some rows of an output, without any padding."""
    stop = len(output) if stop is None else min(stop, len(output))
    if isinstance(output, OnDisk) and output.shapes:
        return output.rows(start, stop)
    return output[start:stop]


def shapes_of(output: Output) -> tuple[Any, ...]:
    """Returns a value that is equal for two outputs only if all their rows have equal shapes."""
    return output.shape, output.shapes if isinstance(output, OnDisk) else ()


def stacked(rows: Sequence[np.ndarray] | np.ndarray, shape: Sequence[int] = ()) -> np.ndarray:
    """Stacks rows, and pads them with zeros to `shape` or else to the largest of them."""
    if isinstance(rows, np.ndarray):
        return rows
    shape = shape or _largest(row.shape for row in rows)
    array = np.zeros((len(rows), *shape), rows[0].dtype if rows else np.float32)
    for index, row in enumerate(rows):
        array[index, ...][tuple(map(slice, row.shape))] = row
    return array


def write_outputs(batches: Iterable[Sequence[Rows]], folder: Path) -> list[OnDisk]:
    """Joins the batches of each output in one file, replacing any earlier file in the folder."""
    folder.mkdir(exist_ok=True)
    shapes: list[list[tuple[int, ...]]] = []
    # These have the type and the shape of each output's first row, and are empty.
    firsts: list[np.ndarray] | None = None
    for batch in batches:
        found = [(rows[0][None] if isinstance(rows, list) else rows)[:0].copy() for rows in batch]
        mode = "wb" if firsts is None else "ab"
        if firsts is None:
            firsts = [each.astype(np.promote_types(each.dtype, np.float32)) for each in found]
            shapes = [[] for _ in batch]
        earlier, ranks = ([each.ndim for each in side] for side in (firsts, found))
        if ranks != earlier:
            raise ValueError(f"its outputs change their ranks with the input: {earlier}, {ranks}")
        for index, rows in enumerate(batch):
            with (folder / f"{index}.bin").open(mode) as file:
                for part in rows if isinstance(rows, list) else [rows]:
                    part.astype(firsts[index].dtype, copy=False).tofile(file)
            is_list = isinstance(rows, list)
            own = [row.shape for row in rows] if is_list else [found[index].shape[1:]] * len(rows)
            shapes[index] += own
    return [
        OnDisk(
            folder / f"{index}.bin",
            (len(own), *_largest(own or [first.shape[1:]])),
            first.dtype,
            tuple(own) if len(set(own)) > 1 else (),
        )
        for index, (own, first) in enumerate(zip(shapes, firsts or [], strict=True))
    ]


def _largest(shapes: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(map(max, zip(*set(shapes), strict=True)))
