"""Passes a Python caller's loss, optimizer and dataset to the workers in a file."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from photofinish.datasets.preprocessing import Input, Tensors
from photofinish.errors import InputError
from photofinish.interfaces import Model
from photofinish.loading import pickling
from photofinish.loading.live_data import split_batch
from photofinish.loading.live_sampling import loader_indices
from photofinish.loading.signatures import as_arrays
from photofinish.scenarios.training import objective
from photofinish.scenarios.training.batches import Batch, Data

FILE = "training.pt"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Given:
    """The objects that a caller gave. Those that were not given have their defaults."""

    loss: Any = None
    optimizer: Any = None
    dataset: Any = None
    collate: Callable[[Any], Any] = default_collate


def hand_over(given: Given, data: Any, labels: Any, folder: Path) -> None:
    """Saves the objects in `folder`.

    A dataset is passed unchanged, so that loading takes as long as it does for the caller.
    """
    if isinstance(given.optimizer, torch.optim.Optimizer):
        given = dataclasses.replace(given, optimizer=objective.optimizer_for(given.optimizer, None))
    if isinstance(data, DataLoader):
        if data.batch_sampler is None:
            raise InputError("this loader's dataset makes its own batches; give one of examples")
        dataset: Any = data.dataset
        with torch.random.fork_rng(devices=[]):
            indices = loader_indices(data)
        if indices is not None and not _are_all(indices, dataset):
            dataset = Subset(dataset, indices)
        given = dataclasses.replace(given, dataset=dataset, collate=data.collate_fn)
    elif isinstance(data, Dataset):
        given = dataclasses.replace(given, dataset=data)
    elif _are_values(labels) and not isinstance(data, list):
        given = dataclasses.replace(given, dataset=_examples(data, labels))
    cure = "open files in `__getitem__`, and remove whatever else cannot be pickled"
    pickling.save_given(given, folder / FILE, "the data, loss or optimizer", cure)


def take_over(folder: Path) -> Given:
    """Loads what `hand_over` saved, in a worker."""
    if not (folder / FILE).exists():
        return Given()
    return torch.load(folder / FILE, map_location="cpu", weights_only=False)


def as_data(given: Given, model: Model) -> tuple[Data, int | None]:
    """Returns the given dataset as training data, and its length if it has one."""
    if not isinstance(model.preprocess, Tensors):
        raise InputError("a dataset must give tensors; leave out preprocess, or give a list")
    collate = functools.partial(_collated, given.collate, model.preprocess.inputs)
    count = len(given.dataset) if isinstance(given.dataset, Sized) else None
    return Data(given.dataset, collate), count


def _are_all(indices: list[Any], dataset: Any) -> bool:
    return isinstance(dataset, Sized) and indices == list(range(len(dataset)))


def _are_values(labels: Any) -> bool:
    """Tells whether the targets are not one class each, as in regression or segmentation."""
    if not isinstance(labels, torch.Tensor | np.ndarray):
        return False
    floating = labels.is_floating_point() if torch.is_tensor(labels) else labels.dtype.kind == "f"
    return floating or labels.ndim > 1


def _examples(batch: Any, targets: Any) -> list[tuple[Any, torch.Tensor]]:
    names, arrays = zip(*as_arrays(batch), strict=True)
    rows = zip(*arrays, strict=True)
    inputs = (dict(zip(names, row, strict=True)) for row in rows) if names[0] else rows
    return list(zip(inputs, torch.as_tensor(targets).detach().cpu(), strict=False))


def _collated(collate: Callable[[Any], Any], inputs: Sequence[Input], examples: Any) -> Batch:
    found, targets = split_batch(collate(examples), inputs)
    values: Any
    if isinstance(found, Mapping):
        values = (
            [found[each.name] for each in inputs] if inputs[0].name in found else found.values()
        )
    else:
        values = found if isinstance(found, tuple | list) else [found]
    names = itertools.islice((each.name for each in inputs), len(values))
    batch = dict(zip(names, map(torch.as_tensor, values), strict=True)), targets
    return tree_map_only(torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, batch)
