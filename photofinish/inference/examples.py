"""Which examples a run scores, and which others it calibrates on."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from photofinish.datasets import downloads, images, samples
from photofinish.datasets.labels import class_indices
from photofinish.datasets.source import Source
from photofinish.datasets.tables import read_table
from photofinish.errors import InputError
from photofinish.folders import data_folder, shortest
from photofinish.inference.request import Request
from photofinish.interfaces import Examples, Model

SAMPLE_EXAMPLES = 128
CALIBRATION_EXAMPLES = 64
SET_ASIDE_SHARE = 0.1


@dataclass(frozen=True)
class Chosen:
    scored: Examples
    calibration: Examples | None
    notes: list[str] = field(default_factory=list)


def choose(model: Model, request: Request, calibrate: bool) -> Chosen:
    notes = []
    data = request.data
    if model.examples and (data or request.calibration_data):
        notes.append("This model brings its own examples, so it leaves the given data aside.")
        request, data = replace(request, data=None, calibration_data=None), None
    elif not model.examples and not data and (data := _find_imagenet(model)):
        notes.append(f"Scoring on {shortest(Path(data))}, found in the data folder.")

    if data:
        pool = _labelled(_read(data, model, request, train=False), model)
    else:
        pool = model.examples or samples.examples(model.task, SAMPLE_EXAMPLES, seed=0)
    order = stratified_order([None] * len(pool.items) if pool.labels is None else pool.labels)
    calibration = _separate_calibration(data, model, request) if calibrate else None
    if calibrate and calibration is None:
        spare = len(order) - (request.examples or len(order))
        count = min(CALIBRATION_EXAMPLES, max(1, spare, int(len(order) * SET_ASIDE_SHARE)))
        if count >= len(order):
            raise InputError(
                f"{pool.name} is too small to score and to calibrate INT8 on; "
                "add examples, or give --calibration-data"
            )
        aside = replace(pool, name=f"{count} examples set aside from {pool.name}")
        order, calibration = order[:-count], _take(aside, order[-count:])
    return Chosen(_take(pool, order[: request.examples]), calibration, notes)


def stratified_order(labels: Sequence[Hashable]) -> list[int]:
    """A seeded shuffle in which every first or last part holds the classes in proportion."""
    rng = random.Random(0)
    members = defaultdict(list)
    for index, label in enumerate(labels):
        members[label].append(index)
    places: dict[int, float] = {}
    for indices in members.values():
        rng.shuffle(indices)
        offset = rng.random()
        places |= {index: (rank + offset) / len(indices) for rank, index in enumerate(indices)}
    return sorted(places, key=places.__getitem__)


def _separate_calibration(data: str | None, model: Model, request: Request) -> Examples | None:
    """Calibration examples that cost no scored one, if there are any."""
    if request.calibration_data:
        source = _read(request.calibration_data, model, request, train=True)
    elif data and _has_train_split(data):
        source = _read(data, model, request, train=True)
    elif data or model.examples:
        return None if data else model.calibration
    else:
        return samples.examples(model.task, CALIBRATION_EXAMPLES // 2, seed=1)
    order = stratified_order(source.labels or [None] * len(source.items))[:CALIBRATION_EXAMPLES]
    return _take(
        Examples(name=f"{len(order)} examples of {source.name}", items=source.items), order
    )


def _has_train_split(data: str) -> bool:
    path = Path(data).expanduser()
    if not path.is_dir():
        return not path.exists()
    return all(images.find_split(path, names) for names in (["train"], images.SCORED_SPLITS))


def locate(data: str) -> tuple[Path, str, str]:
    """Where the data would be, the task that it is for, and its name."""
    path = Path(data).expanduser()
    if path.exists():
        return path, "image" if path.is_dir() else "text", path.resolve().name
    if data.lower() in downloads.TASKS:
        return path, downloads.TASKS[data.lower()], data.lower()
    raise InputError(
        f"there is no file or folder {data}; give an image folder, a table of texts, "
        f"or one of {', '.join(downloads.TASKS)}"
    )


def _read(data: str, model: Model, request: Request, train: bool) -> Source:
    path, task, name = locate(data)
    if task != model.task:
        cure = {
            "image": "give it a folder of images",
            "text": "give it a .csv, .tsv or .parquet table",
            "tensor": "leave the data out, or return a photofinish.Model that can preprocess it",
        }
        raise InputError(
            f"{data} is read as {task} data, which this model does not take; {cure[model.task]}"
        )
    if not path.exists():
        path, name = downloads.download(name, train), f"{name}/{'train' if train else 'test'}"
    if task == "text":
        return read_table(path, name, request.text_column, request.label_column)
    splits = ["train", *images.SCORED_SPLITS] if train else [*images.SCORED_SPLITS, "train"]
    if split := images.find_split(path, splits):
        return images.read_folder(split, f"{name}/{split.name}")
    return images.read_folder(path, name)


def _labelled(source: Source, model: Model) -> Examples:
    """Random weights would score by chance, so their labels are left out."""
    labels = None
    if source.labels and not model.random_weights:
        if not model.classes:
            raise InputError(f"{source.name} has labels, so the model needs to name its `classes`")
        labels = class_indices(source.labels, model.classes, source.name)
    return Examples(name=source.name, items=source.items, labels=labels)


def _find_imagenet(model: Model) -> str | None:
    """A `val/` in the data folder or one below it, if its folders are this model's classes."""
    if model.task != "image" or model.random_weights:
        return None
    known = {name for names in model.classes for name in names}
    for val in (*data_folder().glob("val/"), *sorted(data_folder().glob("*/val/"))):
        folders = {each.name for each in val.glob("[!._]*") if each.is_dir()}
        if folders and folders <= known:
            return str(val.parent)
    return None


def _take(examples: Examples, indices: Sequence[int]) -> Examples:
    labels = None if examples.labels is None else [examples.labels[index] for index in indices]
    return replace(examples, items=[examples.items[index] for index in indices], labels=labels)
