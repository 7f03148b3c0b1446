"""Spares a row most of its scoring, if its variant's outputs do not depend on the batch size."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from photofinish.measure.outputs import OnDisk, Rows, rows_of
from photofinish.results.schema import Row
from photofinish.storage.cache import digest

# This share of the examples is compared, up to this many, and always at least two whole batches.
COMPARED_SHARE, MAX_COMPARED_EXAMPLES = 1 / 8, 32
# No value may differ by more than this share of the usual spread, which is FP32's own limit.
TOLERANCE = 1e-3
MAX_KEPT_BYTES = 2**26


@dataclass(frozen=True)
class EarlierOutputs:
    """A variant's outputs for every example, and the batch size at which they were scored.

    `extreme` is the example with the largest output, where a runtime is most likely to go wrong.
    """

    outputs: list[OnDisk]
    batch_size: int
    extreme: int

    def batches_to_compare(self, batch_size: int) -> list[int]:
        """Chooses evenly spaced batches from the first to the last, and the extreme example's."""
        count = len(self.outputs[0])
        compared = min(COMPARED_SHARE * count, MAX_COMPARED_EXAMPLES)
        last = math.ceil(count / batch_size) - 1
        spaced = np.linspace(0, last, max(math.ceil(compared / batch_size), 2))
        return sorted({*map(round, spaced), self.extreme // batch_size})

    def match(self, batches: Sequence[Sequence[Rows]], starts: Sequence[int]) -> bool:
        """Tells whether batches that begin at these examples repeat the earlier outputs."""
        return all(len(batch) == len(self.outputs) for batch in batches) and all(
            _repeats([batch[index] for batch in batches], starts, output)
            for index, output in enumerate(self.outputs)
        )


def _repeats(batches: Sequence[Rows], starts: Sequence[int], earlier: OnDisk) -> bool:
    """Compares value by value. The spread is a median, since masks would inflate a mean."""
    rows = rows_of(earlier)
    finite = _finite(np.concatenate(rows, axis=None) if isinstance(rows, list) else rows)
    tolerance = TOLERANCE * np.median(np.abs(finite - np.median(finite, axis=0)))
    return all(
        len(batch) <= len(rows) - start
        and all(
            ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=tolerance)
            for ours, theirs in zip(batch, rows[start:], strict=False)
        )
        for batch, start in zip(batches, starts, strict=True)
    )


def _finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, posinf=0, neginf=0)


class ScoredVariants:
    """Keeps each variant's first outputs in `folder`, for its rows at other batch sizes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept: dict[str, EarlierOutputs] = {}

    def find(self, row: Row) -> EarlierOutputs | None:
        found = self._kept.get(_key(row))
        return found if found and found.batch_size != row.batch_size else None

    def keep(self, row: Row, outputs: list[OnDisk]) -> None:
        """Keeps a row's outputs if they are its variant's first, and each has a row per example."""
        key, sizes = _key(row), [math.prod(each.shape) * each.dtype.itemsize for each in outputs]
        by_example = len(set(map(len, outputs))) == 1 and all(sizes)
        if key in self._kept or not by_example or sum(sizes) > MAX_KEPT_BYTES:
            return
        copies = [replace(each, file=self._folder / f"{key}-{each.file.name}") for each in outputs]
        for each, copy in zip(outputs, copies, strict=True):
            shutil.copyfile(each.file, copy.file)
        largest = np.abs(_finite(outputs[0][:])).reshape(len(outputs[0]), -1).max(axis=1)
        self._kept[key] = EarlierOutputs(copies, row.batch_size, int(largest.argmax()))


def _key(row: Row) -> str:
    return digest(row.device, row.backend, row.params)
