"""Defines a task, and the values that its functions take and return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from photofinish.datasets.data_spec import DataSpec
from photofinish.datasets.free_shapes import FreeShape
from photofinish.interfaces import Head, ModelRequest
from photofinish.measure.outputs import Output
from photofinish.quality.bootstrap import Tally


@dataclass(frozen=True, kw_only=True)
class TaskMetric:
    """A score of a task's answers. `tally(answers, truths)` gets one of each for every item.

    The change in a `relative` metric, and its limit, are shares of the baseline's value. A baseline
    counts as guessing unless it beats `of_a_constant`, the score of the best constant answer.
    """

    name: str
    title: str
    tally: Callable[[Sequence[Any], Sequence[Any]], Tally]
    higher_is_better: bool = True
    limit: float = 0.01
    relative: bool = False
    of_a_constant: float | None = None


@dataclass(frozen=True, kw_only=True)
class TaskData:
    """A task's items, with the right answer to each in `truths` if the data has labels.

    `groups` lists the indices of items that are scored together or not at all, as the passages of
    one query are. Without it, each item stands alone.
    """

    items: Sequence[Any]
    truths: Sequence[Any] | None
    groups: Sequence[Sequence[int]] | None = None
    notes: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What a task's reader gets. `max_items` is how many will be scored, if there is a limit."""

    data: DataSpec
    pipeline: Any
    label_map: Mapping[str, str]
    max_items: int | None


@dataclass(frozen=True, kw_only=True)
class TaskType:
    """A task. The first of its `metrics` decides, unless the user names another.

    `for_head` returns the task's pipeline for a checkpoint, or None if it is not of this task.
    `for_targets` does so from any model's labels and its first output for a few examples. `read`
    returns None for data that is not in one of the task's formats.

    A pipeline is a frozen dataclass. Its `answer(item, outputs)` gets a list of outputs for each
    example of the item. If the model's own preprocessing will not do, the pipeline also has
    `encode(item)`, which returns those examples, and `free_shape` says how to pad them. Its
    `cuts(item)` tells whether a part of the item is lost.

    An export holds the source of the pipeline's class and of the `helpers`, after the `imports`.

    `label_of(pipeline, item, truth)` gives the label that a user's own metric gets, if that is not
    the truth itself. Answers come from the first `outputs_read` outputs, and any others must stay
    near the baseline's.
    """

    name: str
    metrics: tuple[TaskMetric, ...]
    for_head: Callable[[Head, ModelRequest], Any]
    read: Callable[[Reading], TaskData | None]
    for_targets: Callable[[np.ndarray, Output], Any] | None = None
    free_shape: Callable[[Head], FreeShape | None] | None = None
    helpers: tuple[Any, ...] = ()
    imports: str = ""
    outputs_read: int = 1
    label_of: Callable[[Any, Any, Any], Any] | None = None
