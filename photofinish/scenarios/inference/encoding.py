"""Decides how a model's items become examples: at their own sizes, if the model allows that."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from photofinish.datasets import samples
from photofinish.datasets.free_shapes import Example, FreeShape, collate, size_of
from photofinish.datasets.preprocessing import Tokens
from photofinish.datasets.store import Encode, encoded, preprocessed, readable
from photofinish.errors import InputError, one_line
from photofinish.interfaces import Model
from photofinish.loading.signatures import Counted
from photofinish.loading.state import kept_state, seeded
from photofinish.quality.distances import outputs_agree
from photofinish.request import Request
from photofinish.scenarios.inference.padding import MASK, TOLERANCE
from photofinish.scenarios.inference.reference import run
from photofinish.scenarios.inference.specs import Layout
from photofinish.scenarios.inference.task_data import FoundTask

TOKENS = ("tokens",)
TRIAL_PADDING = 3


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """The function that encodes a model's items, and the layout of the batches that they make.

    `model` has the preprocessing that goes with them. `min_size` is the least size that a variant
    with one shape is built for, so that its export takes texts as long as a fixed shape would.
    """

    model: Model
    encode: Encode
    layout: Layout
    min_size: tuple[int, ...] = ()
    note: str | None = None


def encoding_for(model: Model, found: FoundTask, request: Request) -> Encoding:
    layout = Layout(counted=isinstance(model.module, Counted), decodes=model.decodes)
    fixed = Encoding(
        model=model, encode=functools.partial(encoded, model.preprocess), layout=layout
    )
    if hasattr(found.pipeline, "encode"):
        return _by_pipeline(fixed, found, request)
    if model.task != "text" or request.input_shape or request.from_first_release:
        return fixed
    return _with_free_length(fixed)


def returns_a_dictionary_each(model: Model, items: Sequence[Any]) -> bool:
    """Tells whether a model returns a list with a dictionary for each example, as detectors do."""
    if model.classifies or model.head:
        return False
    item = next(readable(items, {}), None)

    def has_one_each(size: int) -> bool:
        batch = preprocessed([item] * size, model.preprocess)
        found = model.module(**{name: torch.from_numpy(each) for name, each in batch.items()})
        return type(found) is list and len(found) == size and all(type(e) is dict for e in found)

    with contextlib.suppress(Exception), torch.no_grad(), kept_state(model.module), seeded(0):
        return all(map(has_one_each, [model.batch_size] if model.batch_size else [2, 3]))
    return False


def encoded_or_fault(pipeline: Any, item: Any) -> list[Example] | str:
    try:
        return pipeline.encode(item)
    except (ValueError, OSError, RuntimeError) as error:
        return f"{str(item)[:200]}: {one_line(error, 150)}"


def _by_pipeline(fixed: Encoding, found: FoundTask, request: Request) -> Encoding:
    model, pipeline = fixed.model, found.pipeline
    assert found.task and model.head
    shape = found.task.free_shape(model.head) if found.task.free_shape else None
    asked = None if request.image_size else request.input_shape
    size = asked[-len(shape.axes) :] if shape and asked else ()
    layout, min_size = replace(fixed.layout, shape=shape, size=size), fixed.min_size
    if shape and not size:
        axes = None
        if shape.axes == TOKENS:
            axes = _token_axes(model, pipeline.encode("Fine.")[0], shape)
            min_size = _usual_length(model)
        layout = replace(layout, token_axes=axes or {}, padding_matters=axes is None)

    def encode(item: Any) -> list[Example] | str:
        examples = encoded_or_fault(pipeline, item)
        if isinstance(examples, str) or not (shape and size):
            return examples
        return [{k: a[0] for k, a in collate([e], size, shape.fill).items()} for e in examples]

    return replace(
        fixed, encode=lambda items: list(map(encode, items)), layout=layout, min_size=min_size
    )


def _with_free_length(fixed: Encoding) -> Encoding:
    """Frees the length of texts, if a mask marks their ends and padding changes no answer."""
    model, preprocess = fixed.model, fixed.model.preprocess
    if isinstance(preprocess, Tokens) and preprocess.max_length is None:
        return fixed
    try:
        padded = preprocessed(samples.probes("text")[:1], preprocess)
    except InputError:
        return fixed
    mask = padded.get(MASK, np.zeros(0))
    if mask.ndim != 2 or any(each.shape != mask.shape for each in padded.values()) or mask[0, -1]:
        return fixed
    shape = FreeShape(TOKENS, {name: each[0, -1].item() for name, each in padded.items()})
    ((short,),) = encoded(preprocess, samples.probes("text")[:1], trim=True)
    if (axes := _token_axes(model, short, shape)) is None:
        note = f"Texts are padded to {mask.shape[1]} tokens, as the model needs one length."
        return replace(fixed, note=note)
    limit = mask.shape[1]
    if isinstance(preprocess, Tokens) and (most := preprocess.max_length):
        # Only a checkpoint states how many positions it has.
        takes_most = model.head or _outputs(model, short, shape, most) is not None
        limit = most if takes_most else preprocess.length
        preprocess = replace(preprocess, length=limit, padding="longest")
    return Encoding(
        model=replace(model, preprocess=preprocess),
        encode=functools.partial(encoded, preprocess, trim=True),
        layout=replace(fixed.layout, shape=shape, token_axes=axes),
        min_size=(min(mask.shape[1], limit),),
    )


def _usual_length(model: Model) -> tuple[int, ...]:
    assert isinstance(model.preprocess, Tokens) and model.head
    return (min(model.preprocess.length, model.head.max_length or model.preprocess.length),)


def _token_axes(
    model: Model, short: Example, shape: FreeShape
) -> dict[int, tuple[int, ...]] | None:
    """Runs a text with and without padding, to see which axes of its outputs follow its length.

    Gives None if the model takes only one length, or if the padding changes its answers.
    """
    (length,) = size_of(short, 1)
    plain, padded = (_outputs(model, short, shape, length + n) for n in (0, TRIAL_PADDING))
    if plain is None or padded is None or len(plain) != len(padded):
        return None
    found = {}
    for index, (own, other) in enumerate(zip(plain, padded, strict=True)):
        pairs = list(enumerate(zip(own.shape, other.shape, strict=False)))
        axes = tuple(axis for axis, sizes in pairs if sizes == (length, length + TRIAL_PADDING))
        kept = other[tuple(slice(length if axis in axes else None) for axis, _ in pairs)]
        if not outputs_agree(kept, own, TOLERANCE) or (axes and len(own) != _trial_size(model)):
            return None
        if axes:
            found[index] = axes
    return found


def _outputs(model: Model, short: Example, shape: FreeShape, length: int) -> list[Any] | None:
    with contextlib.suppress(Exception):
        batch = collate([short] * _trial_size(model), (length,), shape.fill)
        return run(model.module, [{name: torch.from_numpy(each) for name, each in batch.items()}])
    return None


def _trial_size(model: Model) -> int:
    return model.batch_size or 2
