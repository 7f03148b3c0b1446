"""Passes a model and data from the caller's own process to the workers, through files."""

import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import nn

from photofinish.datasets.data_spec import resolve
from photofinish.datasets.source import Source
from photofinish.datasets.tables import holds_images
from photofinish.errors import InputError
from photofinish.interfaces import Examples, Model, ModelRequest, Task
from photofinish.loading import adapters, live_data, pickling
from photofinish.loading.signatures import arguments_of, as_arrays, named
from photofinish.loading.sources import task_of
from photofinish.loading.user_files import set_import_path

MODEL_FILE, PATH_FILE = "live.pt", "import-path.txt"


@dataclasses.dataclass(frozen=True)
class Live:
    """What a caller of the Python API passed in.

    With `names`, each item of `source` is a list of arrays. Without them, the items still need
    preprocessing.
    """

    model: nn.Module | Model
    preprocess: Callable[[Sequence[Any]], Any] | None
    classes: Sequence[str] | None
    source: Source | None = None
    names: list[str] | None = None


def unwrapped(model: Any) -> Any:
    """Take a module out of DataParallel and torch.compile, which are only ways to run it."""
    while isinstance(model, nn.DataParallel) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, nn.DataParallel) else model._orig_mod
    return model


def hand_over(
    live: Live, data: Any, labels: Any, max_examples: int | None, folder: Path, every_class: bool
) -> None:
    """Store the model and its data in `folder`.

    From a dataset, `max_examples` examples are drawn, and with `every_class` more of rare classes.
    """
    model = unwrapped(live.model)
    if not isinstance(model, nn.Module | Model):
        raise InputError(
            f"the model is {type(model).__name__}; give an nn.Module, a photofinish.Model or a name"
        )
    live = dataclasses.replace(live, model=model)
    raw = isinstance(data, list) and all(isinstance(each, str | Path | Image) for each in data)
    if data is not None and isinstance(model, nn.Module) and not (raw or live.preprocess):
        source, names = live_data.from_tensors(
            data, labels, arguments_of(model)[0], max_examples, folder, every_class
        )
        live = dataclasses.replace(live, source=source, names=names)
    elif data is not None:
        live = dataclasses.replace(live, source=live_data.from_items(data, labels, folder))
    cure = "remove what cannot be pickled, such as open files, locks and hooks that hold them"
    pickling.save_given(live, folder / MODEL_FILE, "the model", cure)
    (folder / PATH_FILE).write_bytes(b"\0".join(os.fsencode(Path(p).absolute()) for p in sys.path))


def take_over(folder: Path, request: ModelRequest) -> tuple[Model, Source | None]:
    """Load what `hand_over` stored.

    The source has the model's examples, with their labels as they were given.
    """
    theirs = [os.fsdecode(each) for each in (folder / PATH_FILE).read_bytes().split(b"\0")]
    set_import_path(list(dict.fromkeys([*theirs, *sys.path])))
    sys.dont_write_bytecode = True
    live: Live = torch.load(folder / MODEL_FILE, map_location="cpu", weights_only=False)
    source = live.source
    if isinstance(live.model, Model):
        model = live.model
    elif source and live.names:
        rows = Examples(name=source.name, items=source.items)
        model = adapters.from_rows(live.model, live.names, rows, request)
        source = dataclasses.replace(source, items=model.examples.items if model.examples else ())
    elif live.preprocess:
        model = _with_preprocess(live, live.model, live.preprocess, request)
    else:
        texts = source and isinstance(source.items[0], str)
        task: Task | None = ("text" if texts else "image") if source else None
        model = adapters.from_module(live.model, request, task=task)
    if live.classes is not None and len(live.classes):
        classes = [[str(name)] for name in live.classes]
        model = dataclasses.replace(model, classes=classes, classifies=True)
    return model, source


def _with_preprocess(
    live: Live, module: nn.Module, preprocess: Callable[..., Any], request: ModelRequest
) -> Model:
    data = resolve(request.data, request)
    if not (live.source or data):
        raise InputError("a preprocess function needs data to work on; give a list or a path")
    task: Task
    if data is None:
        task = "tensor"
    elif data.path.is_file():
        task = "image" if holds_images(data.path, data.encoding) else "text"
    else:
        task = task_of(data, has_tokenizer=False)
    module, inputs = named(module)
    names = [each.name for each in inputs]

    def by_name(items: Sequence[Any]) -> Any:
        arrays = as_arrays(preprocess(items))
        return {name or names[index]: torch.as_tensor(a) for index, (name, a) in enumerate(arrays)}

    return Model(module=module, task=task, preprocess=by_name, classifies=None)
