"""Finds a model's task, and chooses the examples of that task's data to score and calibrate on."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from photofinish.datasets.data_spec import DataSpec, resolve
from photofinish.datasets.source import Lazy, Source
from photofinish.errors import InputError
from photofinish.interfaces import Examples, Model
from photofinish.loading import sources
from photofinish.loading.builder import model_request
from photofinish.loading.sampling import (
    CALIBRATION_EXAMPLES,
    MIN_SPARE_EXAMPLES,
    SET_ASIDE_SHARE,
    Calibrate,
    Chosen,
    choose,
)
from photofinish.measure.outputs import Output
from photofinish.request import Request
from photofinish.tasks._table import tasks
from photofinish.tasks._task import Reading, TaskData, TaskType


@dataclass(frozen=True, kw_only=True)
class FoundTask:
    """A model's task and pipeline, if it has one, and the scored items' labels, if they have any.

    The task's own metrics apply only if the labels are `in_its_form`.
    """

    task: TaskType | None = None
    pipeline: Any = None
    truths: Sequence[Any] | None = None
    in_its_form: bool = False


def choose_with_task(
    model: Model, request: Request, calibrate: Calibrate, scratch: Path, source: Source | None
) -> tuple[Chosen, FoundTask]:
    """Reads the data in the format of the model's task, or else as any model's data is read."""
    data = resolve(request.data, request)
    fitting = _fitting_tasks(model, request, data)
    if fitting:
        model = replace(model, classifies=False)
    for found in fitting if data and not data.download else ():
        if read := _read(found, data, request):
            return _sampled(model, found, read, request, calibrate)
    chosen = choose(model, request, calibrate, scratch, source)
    found = next(iter(fitting), FoundTask())
    if chosen.targets and not (model.random_weights or request.from_first_release):
        found = replace(found, truths=chosen.targets.values)
    return chosen, found


def for_outputs(found: FoundTask, output: Output) -> FoundTask:
    """Finds the task of a model whose labels are numbers, from its first output."""
    if found.in_its_form or not found.truths or len(set(map(np.shape, found.truths))) > 1:
        return found
    targets = np.array(found.truths)
    if targets.dtype.kind not in "fiub" or not np.isfinite(targets).all():
        return found
    for task in tasks():
        if task.for_targets and (pipeline := task.for_targets(targets, output)):
            return replace(found, task=task, pipeline=pipeline, in_its_form=True)
    return found


def _fitting_tasks(model: Model, request: Request, data: DataSpec | None) -> list[FoundTask]:
    preprocessed = data and data.kind == "arrays" and model.task != "tensor"
    if not model.head or preprocessed or request.from_first_release or request.outputs == "classes":
        return []
    asked = model_request(request.models[0], request)
    pipelines = ((task, task.for_head(model.head, asked)) for task in tasks())
    return [FoundTask(task=task, pipeline=pipeline) for task, pipeline in pipelines if pipeline]


def _read(found: FoundTask, data: DataSpec | None, request: Request) -> TaskData | None:
    assert found.task and data
    reading = Reading(
        data=data,
        pipeline=found.pipeline,
        label_map=request.label_map or {},
        max_items=request.max_examples(),
    )
    if (read := found.task.read(reading)) and not read.items:
        if read.unreadable:
            raise sources.nothing_readable(data.path.name, read.unreadable[0])
        raise InputError(f"{data.given} has no examples; add some")
    return read


def _sampled(
    model: Model, found: FoundTask, data: TaskData, request: Request, calibrate: Calibrate
) -> tuple[Chosen, FoundTask]:
    """Draws whole groups in a seeded order. The last ones are set aside to calibrate on."""
    name, total = Path(str(request.data)).resolve().name, len(data.items)
    groups = list(data.groups or ([index] for index in range(total)))
    random.Random(0).shuffle(groups)
    size = request.max_examples() or total
    calibration = _given_calibration(found, request) if calibrate else None
    spare: list[int] = []
    if calibrate is True and not calibration:
        count = min(CALIBRATION_EXAMPLES, max(1, total - size, int(total * SET_ASIDE_SHARE)))
        while len(spare) < count and len(groups) > 1:
            spare += groups.pop()
    scored: dict[int, None] = {}
    for group in groups:
        if len(scored) < size:
            scored |= dict.fromkeys(group)
    if calibrate == "if spare" and not calibration and total - len(scored) >= MIN_SPARE_EXAMPLES:
        spare = [index for group in reversed(groups) for index in group]
    if spare := [index for index in spare if index not in scored][:CALIBRATION_EXAMPLES]:
        aside = f"{len(spare)} examples set aside from {name}"
        calibration = Examples(name=aside, items=Lazy(data.items.__getitem__, spare))
    chosen = Chosen(
        model=model,
        scored=Examples(name=name, items=[data.items[index] for index in scored]),
        calibration=calibration,
        notes=data.notes,
        unreadable=data.unreadable,
        available=total,
    )
    if data.truths is None or model.random_weights:
        return chosen, found
    return chosen, replace(found, truths=[data.truths[i] for i in scored], in_its_form=True)


def _given_calibration(found: FoundTask, request: Request) -> Examples | None:
    if not (data := resolve(request.calibration_data, request)):
        return None
    if not (read := _read(found, data, request)):
        raise InputError(f"{data.given} is not in the format of --data; give both in one format")
    count = min(CALIBRATION_EXAMPLES, len(read.items))
    items = [read.items[i] for i in random.Random(0).sample(range(len(read.items)), count)]
    return Examples(name=f"{count} examples of {data.path.resolve().name}", items=items)
