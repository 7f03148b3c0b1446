"""Builds a `Model` from a module that has no preprocessing, using its inputs and the data."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from photofinish.datasets.data_spec import resolve
from photofinish.datasets.labels import named_classes
from photofinish.datasets.preprocessing import Images, Input, Tensors, Tokens
from photofinish.datasets.source import Lazy
from photofinish.errors import InputError, one_line
from photofinish.interfaces import Examples, Model, ModelRequest, Task
from photofinish.loading.modules import in_fp32
from photofinish.loading.signatures import AsDictionary, as_arrays, named, parse_input
from photofinish.loading.sources import task_of
from photofinish.loading.state import kept_state
from photofinish.processes import hub_kernels
from photofinish.request import check_example

IMAGE_SHAPE = (3, 224, 224)
TOKENS = 128
# A plain module does not say how many tokens it takes, and few encoders take more than this.
MAX_TOKENS = 512
TOKEN_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
RANDOM_EXAMPLES, RANDOM_CALIBRATION = 128, 32
# With fewer examples than this, none can be set aside for calibration.
MIN_EXAMPLES_TO_SPLIT = 16


def from_module(
    module: nn.Module, request: ModelRequest, batch: Any = None, task: Task | None = None
) -> Model:
    """Build a `Model` from a plain module.

    `batch` holds inputs that the module takes. They become the examples if there is no other data.
    """
    if batch is None:
        module, inputs = named(module, [parse_input(each) for each in request.inputs])
        return from_inputs(module, inputs, request, task=task)
    arrays = [array for _, array in as_arrays(batch)]
    rows = Lazy(lambda index: [array[index] for array in arrays], range(len(arrays[0])))
    names = [name for name, _ in as_arrays(batch)]
    return from_rows(module, names, Examples(name="the given inputs", items=rows), request)


def from_rows(
    module: nn.Module, names: Sequence[str], rows: Examples, request: ModelRequest
) -> Model:
    """Build a `Model` from a module and its examples, each a list with one array per name."""
    given = [
        Input(name, array.shape, "float32" if array.dtype.kind == "f" else str(array.dtype))
        for name, array in zip(names, rows.items[0], strict=True)
    ]
    original, (module, inputs) = module, named(module, given)
    items = Lazy(lambda row: {i.name: a for i, a in zip(inputs, row, strict=True)}, rows.items)
    model = _model(module, "tensor", Tensors(inputs), request)
    if isinstance(module, AsDictionary) and len(names) == 1 and not _runs(model, items, 2):
        return from_rows(original, [""], rows, request)
    if not _runs(model, items, 2 if len(items) == 3 else 3) and _runs(model, items, len(items)):
        model = replace(model, batch_size=len(items))
    if request.data:
        return replace(from_inputs(module, inputs, request), batch_size=model.batch_size)
    calibration = None
    if len(items) < MIN_EXAMPLES_TO_SPLIT and any(each.dtype == "float32" for each in inputs):
        shuffles = Lazy(functools.partial(_shuffled, items), range(MIN_EXAMPLES_TO_SPLIT))
        calibration = Examples(name="shuffles of the given inputs", items=shuffles)
    return replace(model, examples=replace(rows, items=items), calibration=calibration)


def from_inputs(
    module: nn.Module,
    inputs: Sequence[Input],
    request: ModelRequest,
    folder: Path | None = None,
    task: Task | None = None,
) -> Model:
    """Build a `Model` from a module that takes these inputs by name.

    A tokenizer and a `config.json` are looked for in `folder` and in its parent.
    """
    model = _for_task(module, inputs, request, folder, task)
    configs = (each / "config.json" for each in ((folder, folder.parent) if folder else ()))
    for file in (file for file in configs if file.is_file()):
        with contextlib.suppress(ValueError, AttributeError):
            return _with_classes(model, json.loads(file.read_bytes()).get("id2label"))
    return model


def _with_classes(model: Model, id2label: Mapping[Any, str] | None) -> Model:
    """Give the model the classes of `id2label`, unless their names are only placeholders."""
    names = [name for _, name in sorted((id2label or {}).items(), key=lambda pair: int(pair[0]))]
    if len(names) < 2 or names[0] == "LABEL_0":
        return model
    return replace(model, classes=named_classes(names))


def _for_task(
    module: nn.Module,
    inputs: Sequence[Input],
    request: ModelRequest,
    folder: Path | None,
    task: Task | None,
) -> Model:
    needed = [each for each in inputs if not each.optional] or list(inputs[:1])
    tokenizer = request.tokenizer or _own_tokenizer(module, inputs, folder)
    data = resolve(request.data, request)
    if task is None and data:
        task = task_of(data, has_tokenizer=tokenizer is not None)
    elif task is None:
        task = "text" if tokenizer is not None and not request.inputs else "tensor"
    if task == "image":
        return _model(module, task, _images(module, needed, request), request)
    if task == "text":
        return _model(module, task, _tokens(tokenizer, inputs, needed, request), request)
    if data:
        return _model(module, task, Tensors(inputs), request)
    noise = functools.partial(_noise, [_sized(each, request) for each in needed])
    return replace(
        _model(module, task, Tensors(inputs), request),
        examples=Examples(name="random tensors", items=Lazy(noise, range(RANDOM_EXAMPLES))),
        calibration=Examples(
            name="random tensors",
            items=Lazy(noise, range(RANDOM_EXAMPLES, RANDOM_EXAMPLES + RANDOM_CALIBRATION)),
        ),
    )


def timm_images(name: str, module: nn.Module, shape: tuple[int, ...]) -> Images:
    """Return the preprocessing that a timm model was evaluated with."""
    from timm.data import resolve_model_data_config

    config = resolve_model_data_config(module)
    return Images(
        name=name,
        shape=shape,
        crop_share=config["crop_pct"],
        squash=config["crop_mode"] == "squash",
        interpolation=config["interpolation"],
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )


def _model(module: nn.Module, task: Task, preprocess: Any, request: ModelRequest) -> Model:
    model = Model(
        module=module,
        task=task,
        preprocess=preprocess,
        random_weights=request.random_weights,
        classifies=None,
    )
    heads = (each for each in module.modules() if type(each).__name__.endswith("Classification"))
    return _with_classes(
        model, getattr(getattr(next(heads, None), "config", None), "id2label", None)
    )


def _images(module: nn.Module, needed: Sequence[Input], request: ModelRequest) -> Images:
    only = needed[0]
    config = getattr(module, "pretrained_cfg", None)
    shape: Any = only.shape or request.input_shape or (config or {}).get("input_size", IMAGE_SHAPE)
    if len(needed) > 1 or len(shape) != 3 or only.name in TOKEN_INPUTS:
        raise InputError(
            f"{request.data} is read as images, and {request.name} does not take one image of "
            "three dimensions; for texts add --tokenizer, and otherwise give an .npz file"
        )
    last = shape[2] in (1, 3) and shape[0] not in (1, 3)
    usual = (*IMAGE_SHAPE[1:], 3) if last else IMAGE_SHAPE
    shape = _sized(replace(only, shape=tuple(shape)), request, usual).shape
    shape = (shape[2], *shape[:2]) if last else shape
    if shape[0] not in (1, 3):
        raise InputError(f"an image has 1 or 3 channels, not {shape[0]}; give an .npz file")
    images = (
        timm_images(only.name, module, shape) if config else Images(name=only.name, shape=shape)
    )
    if shape[0] == 1 and not config:
        images = replace(images, mean=(0.0,), std=(1.0,), crop_share=1.0)
    return replace(
        images, channels_last=last, dtype="uint8" if only.dtype == "uint8" else "float32"
    )


def _own_tokenizer(module: nn.Module, inputs: Sequence[Input], folder: Path | None) -> str | None:
    if all(each.name != "input_ids" for each in inputs):
        return None
    folders = (folder, folder.parent) if folder else ()
    beside = (str(each) for each in folders if (each / "tokenizer.json").is_file())
    return next(beside, getattr(module, "name_or_path", None) or None)


def _tokens(
    name: str | None, inputs: Sequence[Input], needed: Sequence[Input], request: ModelRequest
) -> Tokens:
    if name is None:
        raise InputError(
            f"{request.data or 'the list'} holds no images, and texts need a tokenizer; "
            "add --tokenizer with a Hub id or a folder"
        )
    if others := [each.name for each in needed if each.name not in TOKEN_INPUTS]:
        raise InputError(
            f"a tokenizer gives {', '.join(sorted(TOKEN_INPUTS))}, and {request.name} takes "
            f"{others[0]}; rename its arguments, or give tokenized inputs in an .npz file"
        )
    with hub_kernels.guarded():
        from transformers import AutoTokenizer
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=request.trust_remote_code)
    except Exception as error:
        raise InputError(
            f"cannot load the tokenizer {name} ({one_line(error, 200)}); check --tokenizer"
        ) from error
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    wanted = {"attention_mask", "input_ids", *tokenizer.model_input_names}
    kept = [each for each in inputs if each in needed or each.name in wanted]
    shape: Any = _sized(replace(kept[0], shape=kept[0].shape or (None,)), request, (TOKENS,)).shape
    is_free = kept[0].shape in (None, (None,)) and not (request.input_shape or request.inputs)
    max_length = min(tokenizer.model_max_length, MAX_TOKENS) if is_free else None
    return Tokens(tokenizer, shape[0], kept, max_length)


def _sized(given: Input, request: ModelRequest, usual: Sequence[int] | None = None) -> Input:
    """Return the input with every size known.

    The sizes come from the model, from `--input`, from `--input-shape`, or else from `usual`.
    """
    option = {each.name: each for each in map(parse_input, request.inputs)}.get(given.name)
    asked = option.shape if option else request.input_shape
    fixed = given.shape is not None and None not in given.shape
    if asked is not None and given.takes([int(size or 0) for size in asked]):
        return replace(given, shape=asked, bound=option.bound if option else given.bound)
    if asked is not None and (option or not fixed or len(asked) == len(given.shape or ())):
        shape = ",".join(str(size or "ANY") for size in given.shape or ())
        raise InputError(f"{given.name} of {request.name} has the shape {shape}; ask for that")
    if fixed:
        check_example(f"{given.name} of {request.name}", [int(s or 0) for s in given.shape or ()])
        return given
    if given.name in TOKEN_INPUTS:
        usual = (TOKENS,)
    if given.shape is None or usual is None or len(usual) != len(given.shape):
        raise InputError(
            f"give the shape of one input to {request.name}: --input-shape 3,224,224, or for each "
            f"of several inputs, or for integers, --input {given.name}=128:int64; or give --data"
        )
    return replace(given, shape=tuple(a or b for a, b in zip(given.shape, usual, strict=True)))


def _noise(inputs: Sequence[Input], seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    shapes: list[Any] = [each.shape for each in inputs]
    return {
        each.name: rng.standard_normal(shape, np.float32)
        if "float" in (each.dtype or "float")
        else rng.integers(256 if each.dtype == "uint8" else each.bound, size=shape)
        for each, shape in zip(inputs, shapes, strict=True)
    }


def _shuffled(items: Sequence[dict[str, np.ndarray]], seed: int) -> dict[str, np.ndarray]:
    """Return an item with its floats shuffled, which keeps their range.

    Integers stay as they are, since they may be indices or masks.
    """
    rng = np.random.default_rng(seed)
    return {
        name: rng.permuted(array) if array.dtype.kind == "f" and array.ndim else array
        for name, array in items[seed % len(items)].items()
    }


@torch.no_grad()
def _runs(model: Model, items: Sequence[Any], size: int) -> bool:
    """Return whether the model runs on a batch of `size` items."""
    if any(each.is_meta for each in model.module.parameters()):
        # A model that is built for an estimate has no weights, so it cannot be tried.
        return True
    module = in_fp32(model.module.cpu())
    try:
        with kept_state(module):
            module.eval()
            module(**model.preprocess([items[index % len(items)] for index in range(size)]))
    except Exception:
        return False
    return True
