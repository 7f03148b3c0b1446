"""Reads resolved data into a `Source`, with the reader that suits the data and the model."""

import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from photofinish.datasets import class_folders, downloads, samples, tables
from photofinish.datasets.arrays import has_train_arrays, read_arrays
from photofinish.datasets.data_spec import DataSpec, spec_of
from photofinish.datasets.labels import may_be_class
from photofinish.datasets.locations import DOWNLOADS, check_exists
from photofinish.datasets.number_tables import holds_numbers, read_numbers
from photofinish.datasets.preprocessing import Input, Tensors, Tokens
from photofinish.datasets.source import Source
from photofinish.datasets.store import preprocessed
from photofinish.errors import InputError
from photofinish.interfaces import Model, Task
from photofinish.request import Request
from photofinish.storage.paths import data_folder

MAX_NAMED_FAULTS = 100


def task_of(data: DataSpec, has_tokenizer: bool) -> Task:
    """Decide from the data whether a plain module takes images, texts or tensors."""
    if data.kind == "arrays":
        return "tensor"
    if data.kind == "folder":
        return "image" if class_folders.holds_images(data.path) else "text"
    if has_tokenizer:
        return "text"
    if data.download:
        return DOWNLOADS[data.download]
    check_exists(data.given)
    if data.text_column:
        return "image"
    table = data.table(train=False)
    header = tables.header_of(table)
    if tables.find_columns(header, tables.ITEM_COLUMNS["image"]):
        return "image"
    if holds_numbers(table, data.label_column):
        return "tensor"
    return "text" if tables.find_columns(header, tables.ITEM_COLUMNS["text"]) else "image"


def has_train_split(data: DataSpec) -> bool:
    """Return whether the data has a split to calibrate on, apart from the one that is scored."""
    if data.kind == "arrays":
        return has_train_arrays(data.path)
    if data.kind == "shards":
        return data.shards(train=False) != data.shards(train=True)
    if data.kind == "folder":
        root = class_folders.unwrapped(data.path)
        return class_folders.find_split(root, True) != class_folders.find_split(root, False)
    return data.kind == "download"


def find_imagenet(model: Model) -> str | None:
    """Find a dataset in the data folder whose `val/` has this model's classes as its folders.

    `val/` may be in the data folder itself, or one level below it.
    """
    if model.task != "image" or model.random_weights:
        return None
    known = {name for names in model.classes for name in names}
    for val in (*data_folder().glob("val/"), *sorted(data_folder().glob("*/val/"))):
        folders = {each.name for each in val.glob("[!._]*") if each.is_dir()}
        if folders and folders <= known:
            return str(val.parent)
    return None


def adapted_to(model: Model, data: DataSpec) -> Model:
    """Return the model without its preprocessing if the data is arrays, which need none."""
    if data.kind != "arrays" or model.task == "tensor":
        return model
    usual = preprocessed(samples.examples(model.task, 1, seed=0).items, model.preprocess)
    inputs = [
        Input(name, (None,) * (array.ndim - 1), str(array.dtype), optional=index > 0)
        for index, (name, array) in enumerate(usual.items())
    ]
    return replace(model, task="tensor", preprocess=Tensors(inputs))


def read(data: DataSpec, model: Model, request: Request, scratch: Path, train: bool) -> Source:
    """Read the split to calibrate on (`train`) or to score, with the reader for its kind."""
    check_exists(data.given)
    name, shards = data.path.resolve().name, data.shards(train)
    _check_kind(data, model)
    if data.download:
        name = f"{data.download}/{'train' if train else 'test'}"
        data = spec_of(str(downloads.download(data.download, train)), data)
    if shards and shards.split:
        name = f"{name}/{shards.split}"
    if isinstance(model.preprocess, Tensors):
        inputs = model.preprocess.inputs
        if data.kind == "arrays":
            source = read_arrays(data.path, name, inputs, scratch, data.label_column, train)
        else:
            source = read_numbers(data.table(train), name, inputs, scratch, data.label_column)
    elif data.kind == "folder":
        label_map = request.label_map or {}
        is_class = functools.partial(may_be_class, classes=model.classes, label_map=label_map)
        source = class_folders.read_split(data, name, model.task, scratch, train, is_class)
    else:
        source = tables.read_table(
            data.path,
            name,
            model.task,
            scratch,
            item_column=data.text_column,
            label_column=data.label_column,
            labelled=model.classifies is not False or bool(request.metric) or request.had_metric,
            encoding=data.encoding,
            shards=shards.files if shards else (),
            pair=tables.pair_in(data.table(train), data.text_column, bool(model.classifies))
            if _takes_pairs(model) and not request.from_first_release
            else None,
        )
    if not source.items:
        raise nothing_readable(name, source.unreadable[0])
    return replace(source, notes=[shards.note, *source.notes]) if shards else source


def _takes_pairs(model: Model) -> bool:
    scores = model.head is not None and model.head.architecture.endswith("SequenceClassification")
    return isinstance(model.preprocess, Tokens) and (scores or model.classifies is not False)


def _check_kind(data: DataSpec, model: Model) -> None:
    takes_arrays = isinstance(model.preprocess, Tensors)
    if takes_arrays != (model.task == "tensor"):
        fits, cure = False, "set the `task` of its Model"
    elif takes_arrays:
        fits = data.kind in ("arrays", "table", "shards")
        cure = "give it an .npz file or a table of numbers"
    else:
        fits = DOWNLOADS[data.download] == model.task if data.download else data.kind != "arrays"
        cure = f"give it a folder or a table of {model.task}s"
    if not fits:
        raise InputError(f"{data.given} is not the kind of data that this model takes; {cure}")


def nothing_readable(name: str, first_fault: str) -> InputError:
    return InputError(f"no example of {name} can be read; repair the first, {first_fault}")


def named_faults(faults: Sequence[str]) -> dict[str, object] | None:
    """Return the unreadable examples in the form that a row's params hold."""
    return {"count": len(faults), "named": list(faults[:MAX_NAMED_FAULTS])} if faults else None


def from_here(faults: Iterable[str]) -> list[str]:
    """Shorten the paths in the messages, so that they start from the current folder."""
    return [each.replace(f"{Path.cwd()}{os.sep}", "") for each in faults]
