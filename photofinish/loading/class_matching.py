"""Matches the data's labels to a model's classes, and finds the output that scores them."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from photofinish.datasets import labels
from photofinish.datasets.source import Lazy, Source
from photofinish.datasets.store import preprocessed, readable
from photofinish.errors import InputError, one_line
from photofinish.interfaces import Examples, Model
from photofinish.loading.modules import named_outputs
from photofinish.loading.sources import nothing_readable
from photofinish.request import Request

SCORE_NAMES = re.compile("logit|score|prob", re.IGNORECASE)
NO_CLASS_SCORES = "The model gives no class scores for the labels."


@dataclass(frozen=True)
class Labelled:
    """A model and its examples, after the labels have been matched to its classes.

    `assumed` says how the classes were named, if neither the model nor the user named them.
    """

    model: Model
    examples: Examples
    scores_output: int = 0
    assumed: str | None = None
    notes: list[str] = field(default_factory=list)


def labelled(source: Source, model: Model, request: Request) -> Labelled:
    """Turn a source's labels into class indices.

    A model with random weights gets no labels, since it would score by chance.
    """
    unlabelled = Examples(name=source.name, items=source.items)
    if not source.labels or model.random_weights:
        return Labelled(model, unlabelled)
    label_map, assumed, notes, output = request.label_map or {}, None, [], 0
    if model.classifies is not False and not model.classes:
        distinct, widths = set(source.labels), _widths(model, source, request)
        output = _scores_output(widths, labels.count_classes(distinct, label_map), request)
        name, count = widths[output]
        if count > 1 or (count == 1 and labels.count_classes(distinct, label_map) == 2):
            classes, assumed = labels.infer_classes(distinct, max(count, 2), label_map)
            model = replace(model, classes=classes)
        if len(widths) > 1 and model.classes:
            notes += [f"Output {output} ({name}) is scored; --scores-output changes that."]
    if model.classifies is False or not model.classes:
        return Labelled(model, unlabelled, notes=[NO_CLASS_SCORES])
    indices = labels.class_indices(source.labels, model.classes, source.name, label_map)
    kept = [position for position, index in enumerate(indices) if index is not None]
    if not kept:
        raise InputError(f"--label-map leaves out every example of {source.name}; keep some")
    if assumed:
        notes.append(f"The model's classes are taken to be {assumed}; --label-map changes that.")
    if left_out := len(indices) - len(kept):
        notes.append(f"--label-map leaves out {left_out} example(s).")
    found = [index for index in indices if index is not None]
    examples = Examples(name=source.name, items=Lazy(source.items.__getitem__, kept), labels=found)
    return Labelled(model, examples, output, assumed, notes)


def _scores_output(widths: Sequence[tuple[str, int]], classes: int, request: Request) -> int:
    """Return the index of the output that holds the class scores.

    `--scores-output` decides if it is given. Otherwise an output's name does, and then how well its
    width suits the labels.
    """
    if request.scores_output is not None:
        if request.scores_output >= len(widths):
            raise InputError(f"--scores-output counts from 0, and there are {len(widths)} outputs")
        return request.scores_output

    def misfit(index: int) -> tuple[object, ...]:
        name, width = widths[index]
        unnamed = not SCORE_NAMES.search(name)
        return not width, unnamed, width not in (classes, 1000), width < classes, width

    return min(range(len(widths)), key=misfit)


@torch.no_grad()
def _widths(model: Model, source: Source, request: Request) -> list[tuple[str, int]]:
    """Return each output's name and its number of scores per example, which is 0 if it has none."""
    faults: dict[int, str] = {}
    if not (items := list(itertools.islice(readable(source.items, faults), 1))):
        raise nothing_readable(source.name, faults[0])
    asked = request.batch_sizes if isinstance(request.batch_sizes, tuple) else ()
    causes = []
    for size in [model.batch_size] if model.batch_size else [2, *sorted(asked)[:1]]:
        arrays = preprocessed(items * size, model.preprocess)
        try:
            outputs = named_outputs(
                model.module, {k: torch.from_numpy(a) for k, a in arrays.items()}
            )
        except Exception as error:
            causes.append(one_line(error))
            continue
        return [(name, _width(each, size)) for name, each in outputs] or [("", 0)]
    shapes = ", ".join(f"{name} {array.shape[1:]} {array.dtype}" for name, array in arrays.items())
    raise InputError(
        f"the model does not run on {source.name} as {shapes} ({causes[0]}); "
        + " ".join(["give --input-shape, or data as the model takes it.", *source.notes])
    )


def _width(output: torch.Tensor, batch_size: int) -> int:
    scores = output.is_floating_point() and output.dim() < 3 and output.shape[:1] == (batch_size,)
    return output[0].numel() if scores else 0
