"""Scores a row with a metric of its outputs, and puts an interval on its change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from photofinish.interfaces import Metric
from photofinish.measure.outputs import Output, Rows, rows_of
from photofinish.quality.bootstrap import (
    MAX_RESAMPLES,
    MIN_RESAMPLES,
    Tally,
    beats_chance,
    paired_score,
)
from photofinish.results.schema import Score

# The bootstrap draws fewer resamples of large outputs, so that a metric reads about this many
# values in all.
BOOTSTRAP_VALUES = 2**27
# A weighted sample grows by these factors when its examples are repeated, for the metric's value
# and for each resample. It does not grow beyond `MAX_REPEATED_VALUES`.
VALUE_REPEATS, RESAMPLE_REPEATS, MAX_REPEATED_VALUES = 64, 4, 2**24


@dataclass(frozen=True)
class Answers:
    """A row's outputs, and the classes that it predicts for the scored examples, if any.

    The outputs with `count` rows have one for each example, and the scored examples come first.
    """

    outputs: Sequence[Output]
    count: int
    classes: np.ndarray | None


def score(
    metric: Metric, ours: Answers, theirs: Answers, labels: Rows, weights: np.ndarray
) -> Score:
    """Returns the metric of `ours`, with its paired change from the baseline's `theirs`."""
    return paired_score(
        metric,
        lambda: tally_of(metric, ours, labels, weights),
        lambda: tally_of(metric, theirs, labels, weights),
        min_margin=metric.min_margin(np.asarray(labels)) if metric.min_margin else None,
        # Unequal weights lower the effective sample size.
        worth=np.sum(weights) ** 2 / np.sum(weights**2),
    )


def is_informative(metric: Metric, theirs: Answers, labels: Any, weights: np.ndarray) -> bool:
    """Tells whether the baseline scores clearly better on its labels than on shuffled ones."""
    return beats_chance(
        metric,
        lambda order: tally_of(metric, theirs, _shuffled(labels, order), weights[order]),
        len(labels),
    )


def tally_of(metric: Metric, answers: Answers, labels: Any, weights: np.ndarray) -> Tally:
    count = len(labels)
    if (from_classes := metric.from_classes) and (classes := answers.classes) is not None:
        return Tally(
            count,
            lambda drawn: from_classes(labels[drawn], classes[drawn], weights[drawn]),
            reads=[classes],
        )
    per_example = [len(each) == answers.count for each in answers.outputs]
    outputs = [
        rows_of(each, 0, count if has_rows else None)
        for each, has_rows in zip(answers.outputs, per_example, strict=True)
    ]
    reads = [part for each in outputs for part in (each if isinstance(each, list) else [each])]
    values = max(sum(each.size for each in reads), 1)
    max_rows = MAX_REPEATED_VALUES * count // values

    def evaluate(drawn: np.ndarray, repeats: int = RESAMPLE_REPEATS) -> float:
        if np.ptp(weights) > 0:
            drawn = _repeated(drawn, weights, min(repeats * len(drawn), max_rows))
        given: list[Any] = [
            taken(each, drawn if has_rows else np.arange(len(each)))
            for each, has_rows in zip(outputs, per_example, strict=True)
        ]
        return metric.function(given, taken(labels, drawn))

    return Tally(
        count,
        evaluate,
        whole=lambda: evaluate(np.arange(count), VALUE_REPEATS),
        resamples=min(max(BOOTSTRAP_VALUES // values, MIN_RESAMPLES), MAX_RESAMPLES),
        reads=reads,
    )


def taken(rows: Any, indices: np.ndarray) -> Any:
    """Selects rows of an array or a list. Arrays are copied, as a metric may write to them."""
    if isinstance(rows, np.ndarray):
        return rows[indices]
    return [rows[i].copy() if isinstance(rows[i], np.ndarray) else rows[i] for i in indices]


def _shuffled(labels: Any, order: np.ndarray) -> Any:
    """Reorders labels. Arrays of several lengths are cut anew, so that each fits its output."""
    if isinstance(labels, list) and all(isinstance(e, np.ndarray) and e.ndim for e in labels):
        values = np.concatenate([labels[index].ravel() for index in order])
        parts = np.split(values, np.cumsum([each.size for each in labels])[:-1])
        return [part.reshape(each.shape) for part, each in zip(parts, labels, strict=True)]
    return taken(labels, order)


def _repeated(drawn: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    """Repeats the drawn examples in proportion to their weights, to about `size` in all.

    A metric that takes no weights then sees the classes in the proportions of the whole data.
    Every example stays at least once, so that no rare class disappears.
    """
    drawn = drawn[np.argsort(weights[drawn], kind="stable")]
    totals = np.cumsum(weights[drawn])
    ends = np.round(totals / totals[-1] * max(size, len(drawn))).astype(int)
    return np.repeat(drawn, np.maximum(np.diff(ends, prepend=0), 1))
