"""Stores a row's outputs for every example on disk, since they may not fit in memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class OnDisk:
    """An array in a file, from which a range of rows can be read."""

    file: Path
    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        width = math.prod(self.shape[1:])
        offset = start * width * self.dtype.itemsize
        values = np.fromfile(self.file, self.dtype, (stop - start) * width, offset=offset)
        return values.reshape(stop - start, *self.shape[1:])


Output = OnDisk | np.ndarray


def write_outputs(batches: Iterable[list[np.ndarray]], folder: Path) -> list[OnDisk]:
    """Joins the batches of each output in one file, replacing any earlier file in the folder."""
    folder.mkdir(exist_ok=True)
    shapes: list[tuple[int, ...]] | None = None
    counts: list[int] = []
    dtypes: list[np.dtype] = []
    for batch in batches:
        found = [array.shape[1:] for array in batch]
        if shapes not in (None, found):
            raise ValueError(f"its outputs change their shapes with the input: {shapes}, {found}")
        dtypes = dtypes or [np.promote_types(array.dtype, np.float32) for array in batch]
        for index, array in enumerate(batch):
            with (folder / f"{index}.bin").open("wb" if shapes is None else "ab") as file:
                array.astype(dtypes[index], copy=False).tofile(file)
        counts = [len(a) + had for a, had in zip(batch, counts or [0] * len(batch), strict=True)]
        shapes = found
    return [
        OnDisk(folder / f"{index}.bin", (count, *shape), dtypes[index])
        for index, (count, shape) in enumerate(zip(counts, shapes or [], strict=True))
    ]
