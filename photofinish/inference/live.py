"""A model and data from the caller's own process, handed to the workers through files."""

import dataclasses
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from photofinish.datasets.arrays import labels_of
from photofinish.datasets.source import Source, spool
from photofinish.errors import InputError, one_line
from photofinish.inference import bare
from photofinish.inference.signatures import as_arrays, named
from photofinish.interfaces import Examples, Model, ModelRequest

MODEL_FILE, PATH_FILE = "live.pt", "import-path.txt"


@dataclasses.dataclass(frozen=True)
class Live:
    """With `names`, each item of `source` is a list of arrays; without, it awaits preprocessing."""

    model: nn.Module | Model
    preprocess: Callable[[Sequence[Any]], Any] | None
    classes: Sequence[str] | None
    source: Source | None = None
    names: list[str] | None = None


def hand_over(live: Live, data: Any, labels: Any, most: int | None, folder: Path) -> None:
    """Of a dataset, `most` examples are drawn. The caller's random state stays as it is."""
    model: Any = live.model
    while isinstance(model, nn.DataParallel) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, nn.DataParallel) else model._orig_mod
    if not isinstance(model, nn.Module | Model):
        raise InputError(
            f"the model is {type(model).__name__}; give an nn.Module, a photofinish.Model or a name"
        )
    live = dataclasses.replace(live, model=model)
    if data is not None:
        states = random.getstate(), np.random.get_state()
        try:
            with torch.random.fork_rng(devices=[]):
                live = _with_data(live, data, labels, most, folder)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
    try:
        torch.save(live, folder / MODEL_FILE, pickle_module=cloudpickle)
    except Exception as error:
        raise InputError(
            f"the model cannot be copied to a worker ({one_line(error)}); remove what cannot be "
            "pickled, such as open files, locks and hooks that hold them"
        ) from error
    (folder / PATH_FILE).write_bytes(b"\0".join(os.fsencode(Path(p).absolute()) for p in sys.path))


def take_over(folder: Path, request: ModelRequest) -> tuple[Model, Source | None]:
    """The source has the model's examples, with their labels as they were given."""
    theirs = [os.fsdecode(each) for each in (folder / PATH_FILE).read_bytes().split(b"\0")]
    sys.path[:] = dict.fromkeys([*theirs, *sys.path])
    sys.dont_write_bytecode = True
    live: Live = torch.load(folder / MODEL_FILE, map_location="cpu", weights_only=False)
    source = live.source
    if isinstance(live.model, Model):
        model = live.model
    elif source and live.names:
        rows = Examples(name=source.name, items=source.items)
        model = bare.from_rows(live.model, live.names, rows, request)
        source = dataclasses.replace(source, items=model.examples.items if model.examples else ())
    elif live.preprocess:
        model = _with_preprocess(live, live.model, live.preprocess, request)
    else:
        model = bare.from_module(live.model, request)
    if live.classes:
        classes = [[str(name)] for name in live.classes]
        model = dataclasses.replace(model, classes=classes, classifies=True)
    return model, source


def _with_preprocess(
    live: Live, module: nn.Module, preprocess: Callable[..., Any], request: ModelRequest
) -> Model:
    if not (live.source or request.data):
        raise InputError("a preprocess function needs data to work on; give a list or a path")
    task = bare.task_of(request, has_tokenizer=False) if request.data else "tensor"
    if request.data and Path(request.data).is_file():
        task = "text"
    argument = named(module)[1][0].name

    def by_name(items: Sequence[Any]) -> Any:
        made = preprocess(items)
        return made if isinstance(made, Mapping) else {argument: made}

    return Model(module=module, task=task, preprocess=by_name, classifies=None)


def _with_data(live: Live, data: Any, labels: Any, most: int | None, folder: Path) -> Live:
    names: list[str] = []
    found: list[np.ndarray] = []

    def rows(batches: Iterable[tuple[Any, Any]]) -> Iterator[list[np.ndarray]]:
        for inputs, targets in batches:
            arrays = as_arrays(inputs)
            names[:] = [name for name, _ in arrays]
            found.extend([] if targets is None else [_array(targets)])
            yield from ([a[index] for _, a in arrays] for index in range(len(arrays[0][1])))

    if live.preprocess or isinstance(live.model, Model):
        if not isinstance(data, list):
            raise InputError("give a list of the items that the preprocess function takes")
        items = spool(data, folder)
        found += [] if labels is None else [_array(labels)]
    elif isinstance(data, Dataset | DataLoader):
        if labels is not None:
            raise InputError(
                "a dataset brings its own labels, as (inputs, label); leave out labels"
            )
        items = spool(rows(map(_split, _sample(data, most))), folder)
    else:
        items = spool(rows([(data, labels)]), folder)
    targets = np.concatenate(found) if found else None
    if not items or (targets is not None and len(targets) != len(items)):
        count = "no" if targets is None else len(targets)
        raise InputError(f"there are {len(items)} examples and {count} labels; give one for each")
    source = Source("the given inputs", items, None if targets is None else labels_of(targets))
    return dataclasses.replace(live, source=source, names=names or None)


def _sample(data: Any, most: int | None) -> Iterator[Any]:
    """A seeded draw, since the first examples of a sorted dataset are all of one class."""
    loader: Any = data if isinstance(data, DataLoader) else DataLoader(data, batch_size=16)
    if not isinstance(loader.dataset, IterableDataset) and loader.batch_size:
        indices = sorted(loader.sampler)
        drawn = sorted(random.Random(0).sample(indices, min(len(indices), most or len(indices))))
        subset = Subset(loader.dataset, drawn)
        loader = DataLoader(subset, batch_size=loader.batch_size, collate_fn=loader.collate_fn)
    count = 0
    for batch in loader:
        yield batch
        count += len(as_arrays(_split(batch)[0])[0][1])
        if most and count >= most:
            return


def _split(batch: Any) -> tuple[Any, Any]:
    """A loader gives inputs, `(inputs, ..., labels)`, or a dictionary with the labels in it."""
    if isinstance(batch, Mapping):
        inputs = {key: value for key, value in batch.items() if key not in ("label", "labels")}
        return inputs, batch.get("labels", batch.get("label"))
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return (batch[0] if len(batch) == 2 else batch[:-1]), batch[-1]
    return batch, None


def _array(values: Any) -> np.ndarray:
    array = np.atleast_1d(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
    # A segmentation's targets would only fill the memory.
    return np.empty((len(array), 0, 0)) if array.ndim > 2 else array
