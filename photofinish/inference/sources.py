"""From the data that a user names to labelled examples that suit the model."""

import itertools
from dataclasses import replace
from pathlib import Path

import torch

from photofinish.datasets import class_folders, downloads, labels, samples
from photofinish.datasets.arrays import is_arrays, read_arrays
from photofinish.datasets.class_folders import SCORED_SPLITS, find_split
from photofinish.datasets.preprocessing import Input, Tensors
from photofinish.datasets.source import Lazy, Source
from photofinish.datasets.store import preprocessed, readable
from photofinish.datasets.tables import read_table
from photofinish.errors import InputError, one_line
from photofinish.folders import data_folder
from photofinish.inference.modules import Flat
from photofinish.inference.request import Request
from photofinish.interfaces import Examples, Model


def check_exists(data: str) -> None:
    if not Path(data).expanduser().exists() and data.lower() not in downloads.TASKS:
        raise InputError(
            f"there is no file or folder {data}; give a folder, a table, an .npz file, "
            f"or one of {', '.join(downloads.TASKS)}"
        )


def has_train_split(data: str) -> bool:
    path = Path(data).expanduser()
    if not path.is_dir():
        return not path.exists()
    return all(find_split(path, names) for names in (["train"], SCORED_SPLITS))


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
        split = find_split(path, ["train", *SCORED_SPLITS] if train else [*SCORED_SPLITS, "train"])
        name += f"/{split.name}" if split else ""
        source = class_folders.read_folder(split or path, name, model.task, scratch)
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


def labelled(
    source: Source, model: Model, request: Request
) -> tuple[Model, Examples, str | None, list[str]]:
    """The model with its classes, the examples, any assumption about the classes, and notes.

    Random weights would score by chance, so their labels are left out.
    """
    unlabelled = Examples(name=source.name, items=source.items)
    if not source.labels or model.random_weights:
        return model, unlabelled, None, []
    label_map, assumed = request.label_map or {}, None
    if model.classifies is not False and not model.classes:
        count = _class_count(model, source, request)
        if count > 1 or (count == 1 and labels.is_binary(set(source.labels))):
            classes, assumed = labels.infer_classes(set(source.labels), max(count, 2), label_map)
            model = replace(model, classes=classes)
    if model.classifies is False or not model.classes:
        return model, unlabelled, None, ["The model gives no class scores, so labels are not used."]
    indices = labels.class_indices(source.labels, model.classes, source.name, label_map)
    kept = [place for place, index in enumerate(indices) if index is not None]
    if not kept:
        raise InputError(f"--label-map leaves out every example of {source.name}; keep some")
    notes = [f"The model's classes are taken to be {assumed}; --label-map changes that."]
    notes = notes if assumed else []
    if left_out := len(indices) - len(kept):
        notes.append(f"--label-map leaves out {left_out} example(s).")
    found = [index for index in indices if index is not None]
    examples = Examples(name=source.name, items=Lazy(source.items.__getitem__, kept), labels=found)
    return model, examples, assumed, notes


@torch.no_grad()
def _class_count(model: Model, source: Source, request: Request) -> int:
    """The width of the first output, or 0 if that is not one score per class."""
    faults: dict[int, str] = {}
    if not (items := list(itertools.islice(readable(source.items, faults), 1))):
        raise nothing_readable(source.name, faults[0])
    asked = request.batch_sizes if isinstance(request.batch_sizes, tuple) else ()
    causes = []
    for size in [model.batch_size] if model.batch_size else [2, *sorted(asked)[:1]]:
        arrays = preprocessed(items * size, model.preprocess)
        try:
            first = Flat(model.module, list(arrays))(*map(torch.from_numpy, arrays.values()))[0]
        except Exception as error:
            causes.append(one_line(error))
            continue
        return first[0].numel() if first.dim() in (1, 2) and first.is_floating_point() else 0
    shapes = ", ".join(f"{name} {array.shape[1:]} {array.dtype}" for name, array in arrays.items())
    raise InputError(
        f"the model does not run on {source.name} as {shapes} ({causes[0]}); "
        "give --input-shape, or data as the model takes it"
    )
