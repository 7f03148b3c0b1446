"""The caller's own batches, datasets and lists, as examples on disk."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from photofinish.datasets.arrays import labels_of
from photofinish.datasets.preprocessing import Input
from photofinish.datasets.source import Source, spool
from photofinish.datasets.tables import LABEL_COLUMNS
from photofinish.errors import InputError, one_line
from photofinish.inference.signatures import as_arrays

NAME = "the given inputs"


def from_items(items: Any, labels: Any, folder: Path) -> Source:
    """For preprocessing to turn into tensors."""
    if not isinstance(items, list):
        raise InputError("give a list of the items that the preprocess function takes")
    return _source(spool(items, folder), [] if labels is None else [_array(labels)], [])


def from_tensors(
    data: Any, labels: Any, arguments: Sequence[Input], most: int | None, folder: Path
) -> tuple[Source, list[str]]:
    """Each item is a list of arrays, for which the names follow. Of a dataset, `most` are drawn."""
    names: list[str] = []
    targets: list[np.ndarray] = []
    listed = isinstance(data, list) and len(data) > max(len(arguments), 1)
    in_batches = listed or isinstance(data, Dataset | DataLoader)
    if isinstance(data, Dataset | DataLoader) and labels is not None:
        raise InputError("a dataset brings its own labels, as (inputs, label); leave out labels")

    def rows() -> Iterator[list[np.ndarray]]:
        shapes, count = None, 0
        for batch in _batches(data, most if labels is None else None) if in_batches else [data]:
            inputs, found = split_batch(batch, arguments)
            arrays = as_arrays(inputs)
            if (own := [array.shape[1:] for _, array in arrays]) != (shapes := shapes or own):
                raise InputError(f"batches have shapes {shapes} and {own}; pad all to one size")
            names[:] = [name for name, _ in arrays]
            targets.extend([] if found is None else [_array(found)])
            yield from ([a[index] for _, a in arrays] for index in range(len(arrays[0][1])))
            count += len(arrays[0][1])
            if most and count >= most and labels is None:
                return

    with _random_states_kept():
        items = spool(rows(), folder)
    drawn = in_batches and most and len(items) >= most and labels is None
    notes = [f"{len(items)} examples are drawn from the dataset."] if drawn else []
    return _source(items, targets if labels is None else [_array(labels)], notes), names


def _source(items: Sequence[Any], targets: Sequence[np.ndarray], notes: list[str]) -> Source:
    count = sum(map(len, targets))
    if not items or (targets and count != len(items)):
        raise InputError(f"there are {len(items)} examples and {count} labels; give one for each")
    labels = labels_of(np.concatenate(targets)) if targets else None
    if targets and not labels:
        notes = [*notes, "The labels are not one class for each example, so they are left aside."]
    return Source(NAME, items, labels, notes=notes)


@contextlib.contextmanager
def _random_states_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _batches(data: Any, most: int | None) -> Iterator[Any]:
    """A seeded draw, since the first examples of a sorted dataset are all of one class."""
    loader: Any = data if isinstance(data, DataLoader) else DataLoader(data, batch_size=16)
    if not isinstance(loader.dataset, IterableDataset) and loader.batch_size:
        indices = sorted(set(getattr(loader.sampler, "indices", range(len(loader.dataset)))))
        drawn = sorted(random.Random(0).sample(indices, min(len(indices), most or len(indices))))
        subset = Subset(loader.dataset, drawn)
        loader = DataLoader(subset, batch_size=loader.batch_size, collate_fn=loader.collate_fn)
    try:
        yield from loader
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"the dataset gives no batches ({one_line(error, 160)}); "
            "give it a transform that makes tensors of one shape"
        ) from error


def split_batch(batch: Any, arguments: Sequence[Input]) -> tuple[Any, Any]:
    """The inputs and the labels. What the model has no argument for is not an input."""
    required = [each.name for each in arguments if not each.optional]
    if isinstance(batch, Mapping):
        keys = [key for key in batch if key in (*LABEL_COLUMNS, "y") and key not in required]
        inputs = {key: value for key, value in batch.items() if key not in keys}
        return inputs, batch[keys[0]] if keys else None
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        return batch, None
    if isinstance(batch[0], Mapping | tuple | list):
        return batch[0], batch[1]
    count = max(len(required), 1)
    # A further tensor is an input if the model can take one, unless it has the shape of labels.
    while count < min(len(batch), len(arguments) or len(batch)) and np.ndim(batch[count]) != 1:
        count += 1
    return batch[:count], batch[count] if count < len(batch) else None


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().to("cpu", torch.float64 if values.is_floating_point() else None)
    array = np.atleast_1d(values)
    # A segmentation's targets would only fill the memory.
    return np.empty((len(array), 0, 0)) if array.ndim > 2 else array
