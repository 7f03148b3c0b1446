"""Pads examples of different sizes into batches, and takes the padding off again.

The functions here are pasted into exports, so they may use only NumPy and each other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Example = dict[str, np.ndarray]
Size = tuple[int, ...]


@dataclass(frozen=True)
class FreeShape:
    """The names of the last `axes` of every input, whose sizes vary, and each input's padding."""

    axes: tuple[str, ...]
    fill: Mapping[str, float]


def size_of(example: Example, rank: int) -> Size:
    shape = next(iter(example.values())).shape
    return shape[len(shape) - rank :]


def padded_size(sizes: Sequence[Size], buckets: Sequence[Size] = ()) -> Size:
    """Return the first bucket that holds all these sizes, or else the least size that does."""
    largest = tuple(map(max, zip(*sizes, strict=True)))
    return next((each for each in buckets if np.less_equal(largest, each).all()), largest)


def collate(examples: Sequence[Example], size: Size, fill: Mapping[str, float]) -> Example:
    """Stack examples into a batch, and pad their last axes at the end to `size`."""
    batch = {}
    for name, first in examples[0].items():
        shape = (len(examples), *first.shape[: first.ndim - len(size)], *size)
        batch[name] = np.full(shape, fill.get(name, 0), first.dtype)
        for row, example in enumerate(examples):
            batch[name][row, ...][tuple(map(slice, example[name].shape))] = example[name]
    return batch


def unbatched(batch: Example, trim: bool) -> list[Example]:
    """Split a batch into its examples. With `trim`, each ends where its attention mask does."""
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    for row in rows if trim else ():
        length = np.flatnonzero(row["attention_mask"]).max(initial=0) + 1
        row.update({name: array[:length] for name, array in row.items()})
    return rows


def without_padding(
    outputs: Sequence[np.ndarray],
    lengths: Sequence[int],
    token_axes: Mapping[int, Sequence[int]],
    counted: bool,
) -> list[Any]:
    """Turn each padded output into a list that holds every example at its own size.

    `token_axes` maps an output's index to the axes that have a value for each token. If the outputs
    are `counted`, the last one says how many rows each example has in the others.
    """
    found: list[Any] = list(outputs)
    if counted:
        lengths = outputs[-1].astype(int).tolist()
        token_axes = dict.fromkeys(range(len(outputs) - 1), (1,))
    for index, axes in token_axes.items():
        follows = [axis in axes for axis in range(1, outputs[index].ndim)]
        found[index] = [
            row[tuple(slice(length if cut else None) for cut in follows)]
            for row, length in zip(outputs[index], lengths, strict=False)
        ]
    return found
