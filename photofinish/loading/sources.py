"""From the data that a user names to a source of the kind that the model takes."""

import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from photofinish.datasets import class_folders, downloads, samples, tables
from photofinish.datasets.arrays import has_train_arrays, is_arrays, read_arrays
from photofinish.datasets.labels import may_be_class
from photofinish.datasets.number_tables import holds_numbers, read_numbers
from photofinish.datasets.preprocessing import Input, Tensors
from photofinish.datasets.records import Table, is_table
from photofinish.datasets.shards import find_shards
from photofinish.datasets.source import Source
from photofinish.datasets.store import preprocessed
from photofinish.errors import InputError
from photofinish.interfaces import Model, ModelRequest, Task
from photofinish.request import Request
from photofinish.storage.paths import data_folder

MAX_NAMED = 100


def check_exists(data: str) -> None:
    if not Path(data).expanduser().exists() and data.lower() not in downloads.TASKS:
        raise InputError(
            f"there is no file or folder {data}; give a folder, a table, an .npz file, "
            f"or one of {', '.join(downloads.TASKS)}"
        )


def task_of(request: ModelRequest, has_tokenizer: bool) -> Task:
    """Decides from the data what a module takes that does not say so itself."""
    if request.data is None:
        return "text" if has_tokenizer and not request.inputs else "tensor"
    path = Path(request.data).expanduser()
    if is_arrays(request.data):
        return "tensor"
    shards = find_shards(path, train=False)
    if path.is_dir() and not shards:
        return "image" if class_folders.holds_images(path) else "text"
    if has_tokenizer:
        return "text"
    if not path.exists():
        return downloads.TASKS.get(request.data.lower(), "image")
    if request.text_column:
        return "image"
    table = Table(path, request.encoding, shards.files if shards else ())
    header = tables.header_of(table)
    if tables.find_columns(header, tables.ITEM_COLUMNS["image"]):
        return "image"
    if holds_numbers(table, request.label_column):
        return "tensor"
    return "text" if tables.find_columns(header, tables.ITEM_COLUMNS["text"]) else "image"


def has_train_split(data: str) -> bool:
    path = Path(data).expanduser()
    if not path.is_dir():
        return not path.exists() or (is_arrays(data) and has_train_arrays(path))
    if shards := find_shards(path, train=False):
        return shards != find_shards(path, train=True)
    root = class_folders.unwrapped(path)
    return class_folders.find_split(root, True) != class_folders.find_split(root, False)


def find_imagenet(model: Model) -> str | None:
    """A `val/` in the data folder or one below it, if its folders are this model's classes."""
    if model.task != "image" or model.random_weights:
        return None
    known = {name for names in model.classes for name in names}
    for val in (*data_folder().glob("val/"), *sorted(data_folder().glob("*/val/"))):
        folders = {each.name for each in val.glob("[!._]*") if each.is_dir()}
        if folders and folders <= known:
            return str(val.parent)
    return None


def taking(model: Model, data: str) -> Model:
    """Arrays are inputs already, so for them the model goes without its preprocessing."""
    if not is_arrays(data) or model.task == "tensor":
        return model
    usual = preprocessed(samples.examples(model.task, 1, seed=0).items, model.preprocess)
    inputs = [
        Input(name, (None,) * (array.ndim - 1), str(array.dtype), optional=place > 0)
        for place, (name, array) in enumerate(usual.items())
    ]
    return replace(model, task="tensor", preprocess=Tensors(inputs))


def read(data: str, model: Model, request: Request, scratch: Path, train: bool) -> Source:
    check_exists(data)
    path = Path(data).expanduser().absolute()
    name = path.resolve().name
    shards = find_shards(path, train)
    _check_kind(data, path, model, in_table=bool(shards) or is_table(path))
    if not path.exists():
        path = downloads.download(data.lower(), train)
        name = f"{data.lower()}/{'train' if train else 'test'}"
    if shards and shards.split:
        name = f"{name}/{shards.split}"
    files = shards.files if shards else ()
    if isinstance(model.preprocess, Tensors):
        inputs = model.preprocess.inputs
        if is_arrays(data):
            source = read_arrays(path, name, inputs, scratch, request.label_column, train)
        else:
            table = Table(path, request.encoding, files)
            source = read_numbers(table, name, inputs, scratch, request.label_column)
    elif path.is_dir() and not shards:
        is_class = functools.partial(
            may_be_class, classes=model.classes, label_map=request.label_map or {}
        )
        source = class_folders.read_split(path, name, model.task, scratch, request, train, is_class)
    else:
        source = tables.read_table(
            path,
            name,
            model.task,
            scratch,
            item_column=request.text_column,
            label_column=request.label_column,
            labelled=model.classifies is not False,
            encoding=request.encoding,
            shards=files,
        )
    if not source.items:
        raise nothing_readable(name, source.unreadable[0])
    return replace(source, notes=[shards.note, *source.notes]) if shards else source


def _check_kind(data: str, path: Path, model: Model, in_table: bool) -> None:
    takes_arrays = isinstance(model.preprocess, Tensors)
    if takes_arrays != (model.task == "tensor"):
        fits, cure = False, "set the `task` of its Model"
    elif takes_arrays:
        fits, cure = is_arrays(data) or in_table, "give it an .npz file or a table of numbers"
    else:
        kind = model.task if path.exists() else downloads.TASKS[data.lower()]
        fits = kind == model.task and not is_arrays(data)
        cure = f"give it a folder or a table of {model.task}s"
    if not fits:
        raise InputError(f"{data} is not the kind of data that this model takes; {cure}")


def nothing_readable(name: str, first_fault: str) -> InputError:
    return InputError(f"no example of {name} can be read; repair the first, {first_fault}")


def named_faults(faults: Sequence[str]) -> dict[str, object] | None:
    """As a row's params hold them."""
    return {"count": len(faults), "named": list(faults[:MAX_NAMED])} if faults else None


def from_here(faults: Iterable[str]) -> list[str]:
    return [each.replace(f"{Path.cwd()}{os.sep}", "") for each in faults]
