"""Scores a row with its task's metrics, and with the user's own."""

import functools
import itertools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from photofinish.interfaces import Metric
from photofinish.measure.outputs import Output, rows_of
from photofinish.quality.bootstrap import beats_chance, paired_score
from photofinish.quality.scoring import Answers, is_informative, score
from photofinish.results.schema import Quality
from photofinish.tasks._task import TaskType


@dataclass(frozen=True, kw_only=True)
class TaskScorer:
    """The scored items with their truths. `windows` counts the examples of each item.

    `deciding` names one of the task's metrics, unless there is a `pickled_metric` of the user's.
    Without a task, the truths are labels for that metric alone.
    """

    task: TaskType | None
    pipeline: Any
    items: Sequence[Any]
    truths: Sequence[Any]
    windows: Sequence[int]
    deciding: str | None = None
    pickled_metric: bytes | None = None

    def add_metrics(
        self, quality: Quality, outputs: Sequence[Output], reference: Sequence[Output]
    ) -> Quality:
        if self.task:
            quality = self._with_task_metrics(self.task, quality, outputs, reference)
        if self.pickled_metric:
            metric = pickle.loads(self.pickled_metric)
            quality = self._with_own_metric(metric, quality, outputs, reference)
        return quality

    def answers(self, outputs: Sequence[Output]) -> list[Any]:
        """Reads the outputs of one item at a time, since all of them may not fit in memory."""
        by_example = [each for each in outputs if len(each) == len(outputs[0])]
        ranges = itertools.pairwise([0, *itertools.accumulate(self.windows)])
        return [
            self.pipeline.answer(
                item, list(zip(*(rows_of(each, *own) for each in by_example), strict=True))
            )
            for item, own in zip(self.items, ranges, strict=True)
        ]

    def _with_task_metrics(
        self,
        task: TaskType,
        quality: Quality,
        outputs: Sequence[Output],
        reference: Sequence[Output],
    ) -> Quality:
        theirs = functools.cache(lambda: self.answers(reference))
        ours = theirs if outputs is reference else functools.cache(lambda: self.answers(outputs))
        scores = {
            metric.name: paired_score(
                metric,
                lambda metric=metric: metric.tally(ours(), self.truths),  # type: ignore[misc]
                lambda metric=metric: metric.tally(theirs(), self.truths),  # type: ignore[misc]
                relative=metric.relative,
            )
            for metric in task.metrics
        }
        deciding = next((e for e in task.metrics if e.name == self.deciding), task.metrics[0])
        beats_a_constant = all(
            each.tally(theirs(), self.truths).value() > each.of_a_constant
            for each in task.metrics
            if each.of_a_constant is not None
        )
        informative = (
            beats_a_constant
            and self.pickled_metric is None
            and beats_chance(
                deciding,
                lambda order: deciding.tally([theirs()[index] for index in order], self.truths),
                len(self.truths),
            )
        )
        return replace(quality, metrics=scores, metric=deciding.name, beats_chance=informative)

    def _with_own_metric(
        self,
        metric: Metric,
        quality: Quality,
        outputs: Sequence[Output],
        reference: Sequence[Output],
    ) -> Quality:
        labels = self._labels()
        weights = np.ones(len(labels))
        ours, theirs = (Answers(side, len(side[0]), None) for side in (outputs, reference))
        quality = quality.decided_by(metric.name, score(metric, ours, theirs, labels, weights))
        return replace(quality, beats_chance=is_informative(metric, theirs, labels, weights))

    def _labels(self) -> Any:
        """Gives each example its item's label, in one array if all are numbers of one shape."""
        labels = list(self.truths)
        if self.task and self.task.label_of:
            pairs = zip(self.items, labels, strict=True)
            labels = [self.task.label_of(self.pipeline, *pair) for pair in pairs]
        labels = [each for each, n in zip(labels, self.windows, strict=True) for _ in range(n)]
        is_plain = all(isinstance(e, np.ndarray | np.generic | float | int | str) for e in labels)
        return np.array(labels) if is_plain and len(set(map(np.shape, labels))) == 1 else labels
