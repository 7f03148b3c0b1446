"""From the data that a user names to a source of the kind that the model takes."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from photofinish.datasets import class_folders, downloads, samples
from photofinish.datasets.arrays import is_arrays, read_arrays
from photofinish.datasets.preprocessing import Input, Tensors
from photofinish.datasets.source import Source
from photofinish.datasets.store import preprocessed
from photofinish.datasets.tables import read_table
from photofinish.errors import InputError
from photofinish.folders import data_folder
from photofinish.interfaces import Model, ModelRequest, Task
from photofinish.request import Request

MOST_NAMED = 100


def check_exists(data: str) -> None:
    if not Path(data).expanduser().exists() and data.lower() not in downloads.TASKS:
        raise InputError(
            f"there is no file or folder {data}; give a folder, a table, an .npz file, "
            f"or one of {', '.join(downloads.TASKS)}"
        )


def task_of(request: ModelRequest, has_tokenizer: bool) -> Task:
    if request.data is None:
        return "text" if has_tokenizer and not request.inputs else "tensor"
    path = Path(request.data).expanduser()
    if is_arrays(request.data):
        return "tensor"
    if path.is_dir():
        return "image" if class_folders.holds_images(path) else "text"
    return "text" if has_tokenizer else downloads.TASKS.get(request.data.lower(), "image")


def has_train_split(data: str) -> bool:
    path = Path(data).expanduser()
    if not path.is_dir():
        return not path.exists()
    return class_folders.find_split(path, True) != class_folders.find_split(path, False)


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
    takes_arrays = isinstance(model.preprocess, Tensors)
    kind = downloads.TASKS[data.lower()] if not path.exists() else model.task
    if kind != model.task or not is_arrays(data) == takes_arrays == (kind == "tensor"):
        cure = f"give it a folder or a table of {model.task}s"
        if model.task == "tensor":
            cure = "give it an .npz file" if takes_arrays else "set the `task` of its Model"
        raise InputError(f"{data} is not the kind of data that this model takes; {cure}")
    if not path.exists():
        path = downloads.download(data.lower(), train)
        name = f"{data.lower()}/{'train' if train else 'test'}"
    if isinstance(model.preprocess, Tensors):
        source = read_arrays(path, name, model.preprocess.inputs, scratch, request.label_column)
    elif path.is_dir():
        source = class_folders.read_split(path, name, model.task, scratch, train)
    else:
        source = read_table(
            path,
            name,
            model.task,
            scratch,
            item_column=request.text_column,
            label_column=request.label_column,
            labelled=model.classifies is not False,
        )
    if not source.items:
        raise nothing_readable(name, source.unreadable[0])
    return source


def nothing_readable(name: str, first_fault: str) -> InputError:
    return InputError(f"no example of {name} can be read; repair the first, {first_fault}")


def named_faults(faults: Sequence[str]) -> dict[str, object] | None:
    """As a row's params hold them."""
    return {"count": len(faults), "named": list(faults[:MOST_NAMED])} if faults else None


def from_here(faults: Iterable[str]) -> list[str]:
    return [each.replace(f"{Path.cwd()}{os.sep}", "") for each in faults]
