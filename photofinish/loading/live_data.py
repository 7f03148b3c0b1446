"""Stores the caller's own batches, datasets and lists as examples on disk."""

import contextlib
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from photofinish.datasets.arrays import labels_of
from photofinish.datasets.preprocessing import Input
from photofinish.datasets.source import Lazy, Source, Targets, spool
from photofinish.datasets.store import as_array
from photofinish.datasets.tables import LABEL_COLUMNS
from photofinish.errors import InputError, one_line
from photofinish.loading.live_sampling import Sample, loader_indices
from photofinish.loading.signatures import as_arrays

NAME = "the given inputs"
NOT_CLASSES = "The labels are not one class for each example, so they are not used."
BATCH_SIZE = 16
# A pass over a dataset for its labels stops at either limit, since the dataset may be endless.
MAX_SCANNED_EXAMPLES = 200_000
MAX_SCANNED_VALUES = 2**30


@dataclass(frozen=True)
class _Pass:
    """The examples that one pass over the data kept.

    If they are a sample, `sample` counts all that the pass saw.
    """

    items: Sequence[Any]
    names: list[str]
    labels: list[str] | None
    notes: list[str]
    sample: Sample | None
    stopped_early: bool
    targets: Targets | None


def from_items(items: Any, labels: Any, folder: Path) -> Source:
    """Store items that a preprocess function will turn into tensors."""
    if not isinstance(items, list):
        raise InputError("give a list of the items that the preprocess function takes")
    return _with_given_labels(spool(items, folder), labels, [])


def from_tensors(
    data: Any,
    labels: Any,
    arguments: Sequence[Input],
    max_examples: int | None,
    folder: Path,
    every_class: bool = True,
) -> tuple[Source, list[str]]:
    """Return a source whose items are lists of arrays, and the names of those arrays.

    From a dataset, `max_examples` examples are drawn, and with `every_class` more of each class.
    """
    if isinstance(data, Dataset | DataLoader) and labels is not None:
        raise InputError("a dataset brings its own labels, as (inputs, label); leave out labels")
    max_examples = max_examples if labels is None else None
    notes = []
    with _random_states_kept():
        if isinstance(data, list) and _holds_batches(data, arguments):
            notes.append(f"The list is read as {len(data)} batch(es) of examples.")
            read = _read(data, arguments, max_examples, every_class, folder)
        elif isinstance(data, Dataset | DataLoader) or _holds_examples(data, arguments):
            read = _read_dataset(data, arguments, max_examples, every_class, folder)
            if isinstance(data, list) and not read.labels and read.items[0][0].ndim > 1:
                notes.append(
                    f"Each element of the list is read as one example, of shape "
                    f"{read.items[0][0].shape}; if they are batches, join them with torch.cat."
                )
        else:
            read = _read([data], arguments, None, every_class, folder)
    notes += read.notes
    if labels is not None:
        return _with_given_labels(read.items, labels, notes), read.names
    source = replace(_source(read.items, read.labels, notes), targets=read.targets)
    if not read.sample or (read.sample.seen == len(read.items) and not read.stopped_early):
        return source, read.names
    notes.append(f"{len(read.items)} examples are drawn from the dataset.")
    if read.stopped_early and read.labels and every_class:
        notes.append(
            f"Only {read.sample.seen:,} of its labels were read, so a rare class may be missed; "
            "a dataset with a `targets` attribute has all of them counted."
        )
    counts = dict(read.sample.counts) if source.labels else None
    return replace(source, notes=notes, label_counts=counts), read.names


def split_batch(batch: Any, arguments: Sequence[Input]) -> tuple[Any, Any]:
    """Return a batch's inputs and labels.

    A part that the model has no argument for is not an input.
    """
    return _split(batch, arguments)[:2]


def _split(batch: Any, arguments: Sequence[Input]) -> tuple[Any, Any, list[str]]:
    """Return a batch's inputs, its labels, and the names of the parts that are neither."""
    required = [each.name for each in arguments if not each.optional]
    if isinstance(batch, Mapping):
        keys = [key for key in batch if key in (*LABEL_COLUMNS, "y") and key not in required]
        inputs = {key: value for key, value in batch.items() if key not in keys}
        return inputs, batch[keys[0]] if keys else None, keys[1:]
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        return batch, None, []
    nested = isinstance(batch[0], Mapping | tuple | list)
    count = 1 if nested else max(len(required), 1)
    # A further tensor is an input if the model can take one, unless it has the shape of labels.
    limit = 0 if nested else min(len(batch), len(arguments) or len(batch))
    while count < limit and len(getattr(batch[count], "shape", ())) > 1:
        count += 1
    unused = [f"element {index}" for index in range(count + 1, len(batch))]
    return (
        batch[0] if nested else batch[:count],
        batch[count] if count < len(batch) else None,
        unused,
    )


def _holds_examples(data: Any, arguments: Sequence[Input]) -> bool:
    """Return whether `data` is a list of examples, and not one batch's inputs and labels."""
    if not isinstance(data, list) or not data:
        return False
    if all(isinstance(each, Mapping) for each in data) or all(isinstance(e, tuple) for e in data):
        return True
    ranks = {len(each.shape) for each in data if hasattr(each, "shape")}
    return len(ranks) < 2 and len(data) > max(len(arguments), 1)


def _holds_batches(data: list[Any], arguments: Sequence[Input]) -> bool:
    """Return whether `data` is `list(loader)` and not a list of examples.

    A loader leaves one of three signs: a label for each row, lists where its dataset has tuples, or
    a short last batch.
    """
    if len({type(each) for each in data}) != 1:
        return False
    sizes, label_per_row = [], True
    for element in data:
        inputs, labels = split_batch(element, arguments)
        parts = inputs if isinstance(inputs, tuple | list) else [inputs]
        values = inputs.values() if isinstance(inputs, Mapping) else parts
        shapes: list[Any] = [getattr(each, "shape", ()) for each in values]
        if max(map(len, shapes), default=0) < 2 or len({shape[:1] for shape in shapes}) > 1:
            return False
        sizes.append(shapes[0][0])
        listed = (len(labels),) if isinstance(labels, tuple | list) else ()
        label_shape = tuple(getattr(labels, "shape", listed))
        if labels is not None and label_shape[:1] != (sizes[-1],):
            return False
        label_per_row &= label_shape in ((sizes[-1],), (sizes[-1], 1))
    if not _holds_examples(data, arguments) and hasattr(data[0], "shape"):
        return False
    short_last = len(set(sizes[:-1])) == 1 and sizes[-1] < sizes[0]
    return label_per_row or short_last or isinstance(data[0], list)


def _read_dataset(
    data: Any, arguments: Sequence[Input], max_examples: int | None, every_class: bool, folder: Path
) -> _Pass:
    loader: Any = data if isinstance(data, DataLoader) else DataLoader(data, batch_size=BATCH_SIZE)
    if (indices := loader_indices(loader)) is None:
        return _read(_batches(loader), arguments, max_examples, every_class, folder)

    def read(chosen: Sequence[Any], size: int | None) -> _Pass:
        subset = Subset(loader.dataset, chosen)
        part = DataLoader(subset, loader.batch_size or BATCH_SIZE, collate_fn=loader.collate_fn)
        return _read(_batches(part), arguments, size, every_class, folder)

    if max_examples is None or len(indices) <= max_examples:
        return read(indices, None)
    if every_class and (stated := _stated_labels(loader.dataset, indices, arguments)):
        sample = Sample(max_examples)
        for label in stated:
            sample.offer(label)
        positions = sample.positions()
        drawn = read([indices[position] for position in positions], None)
        # A `target_transform` or a `collate_fn` can make other labels than those stated.
        if drawn.labels == [stated[position] for position in positions]:
            return replace(drawn, sample=sample)
    # Shuffle, since the first examples of a sorted dataset are all of one class.
    return read(random.Random(0).sample(indices, len(indices)), max_examples)


def _stated_labels(
    dataset: Any, indices: Sequence[Any], arguments: Sequence[Input]
) -> list[str] | None:
    """Return the labels at `indices` without loading an input, if the dataset lists its labels."""
    if not all(isinstance(index, int) for index in indices):
        return None
    if isinstance(dataset, Subset):
        return _stated_labels(
            dataset.dataset, [int(dataset.indices[i]) for i in indices], arguments
        )
    if isinstance(dataset, TensorDataset):
        stated = split_batch(dataset.tensors, arguments)[1]
    else:
        stated = getattr(dataset, "targets", getattr(dataset, "labels", None))
    labels = None if stated is None else _classes(stated)
    return [labels[index] for index in indices] if labels and max(indices) < len(labels) else None


def _read(
    batches: Iterable[Any],
    arguments: Sequence[Input],
    max_examples: int | None,
    every_class: bool,
    folder: Path,
) -> _Pass:
    """Make one pass over the batches.

    With `max_examples`, only examples that may end up in the sample are written.
    """
    sample = Sample(max_examples) if max_examples else None
    names: list[str] = []
    notes: list[str] = []
    labels: list[str] = []
    written: list[int] = []
    kept_targets: list[np.ndarray] = []
    labelled, stopped_early = True, False

    def rows() -> Iterator[list[np.ndarray]]:
        nonlocal labelled, stopped_early
        shapes, seen, values = None, 0, 0
        for batch in batches:
            enough = seen >= MAX_SCANNED_EXAMPLES or values >= MAX_SCANNED_VALUES
            if max_examples and seen >= max_examples and (enough or not (labelled and every_class)):
                stopped_early = True
                return
            inputs, targets, unused = _split(batch, arguments)
            named = as_arrays(inputs)
            arrays = [array for _, array in named]
            if (own := [array.shape[1:] for array in arrays]) != (shapes := shapes or own):
                raise InputError(f"batches have shapes {shapes} and {own}; pad all to one size")
            if not seen and unused:
                notes.append(f"These parts of each example are not used: {', '.join(unused)}.")
            names[:] = [name for name, _ in named]
            classes = None if targets is None else _classes(targets)
            if classes is not None:
                _check_count(len(arrays[0]), len(classes))
            elif labelled and targets is not None:
                notes.append(NOT_CLASSES)
            labelled = labelled and classes is not None
            small = torch.is_tensor(targets) and targets.ndim in (1, 2)
            target_rows = _array(targets) if small and len(targets) == len(arrays[0]) else ()
            for index, label in enumerate(classes or [""] * len(arrays[0])):
                if sample is None or sample.offer(label):
                    written.append(seen + index)
                    labels.append(label)
                    kept_targets.extend(target_rows[index : index + 1])
                    yield [array[index] for array in arrays]
            seen, values = seen + len(arrays[0]), values + sum(array.size for array in arrays)

    items: Sequence[Any] = spool(rows(), folder)
    if not items:
        raise InputError("there are no examples; give at least one")
    values = kept_targets if len(kept_targets) == len(items) and not labelled else []
    if sample:
        drawn = set(sample.positions(labelled and every_class))
        kept = [slot for slot, position in enumerate(written) if position in drawn]
        items, labels = Lazy(items.__getitem__, kept), [labels[slot] for slot in kept]
        values = values and [values[slot] for slot in kept]
    found = Targets(values, NOT_CLASSES) if values else None
    return _Pass(items, names, labels if labelled else None, notes, sample, stopped_early, found)


def _with_given_labels(items: Sequence[Any], labels: Any, notes: list[str]) -> Source:
    if not items:
        raise InputError("there are no examples; give at least one")
    if labels is None:
        return Source(NAME, items, None, notes=notes)
    try:
        array = _array(labels)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"the labels do not form an array ({one_line(error, 120)}); give one class for each "
            "example, pad lists of labels to one length, or leave out labels"
        ) from error
    _check_count(len(items), len(array))
    if classes := labels_of(array):
        return _source(items, classes, notes)
    targets = Targets(list(as_array(labels)), NOT_CLASSES)
    return Source(NAME, items, None, notes=[*notes, NOT_CLASSES], targets=targets)


def _source(items: Sequence[Any], labels: list[str] | None, notes: list[str]) -> Source:
    """Build a source without the examples whose label is missing, unless all labels are."""
    if not labels or not any(labels):
        return Source(NAME, items, None, notes=notes)
    kept = [index for index, label in enumerate(labels) if label]
    faults = [f"{NAME}, example {i}: it has no label" for i, each in enumerate(labels) if not each]
    return Source(NAME, Lazy(items.__getitem__, kept), [labels[i] for i in kept], faults, notes)


def _check_count(examples: int, labels: int) -> None:
    if examples != labels:
        raise InputError(f"there are {examples} examples and {labels} labels; give one for each")


@contextlib.contextmanager
def _random_states_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _batches(loader: DataLoader[Any]) -> Iterator[Any]:
    try:
        yield from loader
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"the dataset gives no batches ({one_line(error, 160)}); "
            "give it a transform that makes tensors of one shape"
        ) from error


def _classes(targets: Any) -> list[str] | None:
    """Return the targets as classes, or None if they are ragged, as a detector's boxes are."""
    if isinstance(targets, Mapping):
        return None
    try:
        return labels_of(_array(targets))
    except (ValueError, TypeError, RuntimeError):
        return None


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        # A segmentation's targets are not classes, and copying them would only fill the memory.
        if values.ndim > 2:
            return np.empty((len(values), 0, 0))
        values = values.detach().to("cpu", torch.float64 if values.is_floating_point() else None)
    return np.atleast_1d(values)
