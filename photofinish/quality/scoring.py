"""Scores a row with a metric, and puts an interval on its change from the baseline."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from photofinish.errors import InputError, one_line
from photofinish.interfaces import Metric
from photofinish.measure.outputs import Output
from photofinish.quality.distances import width
from photofinish.results.schema import Interval, Score
from photofinish.results.stats import CONFIDENCE, digits

# The bootstrap draws fewer resamples of large outputs, so that a metric reads about this many
# values in all.
MIN_RESAMPLES, MAX_RESAMPLES, BOOTSTRAP_VALUES = 200, 1000, 2**27
# A weighted sample grows by these factors when its examples are repeated, for the metric's value
# and for each resample. It does not grow beyond `MAX_REPEATED_VALUES`.
VALUE_REPEATS, RESAMPLE_REPEATS, MAX_REPEATED_VALUES = 64, 4, 2**24


class UndefinedScore(Exception):
    """A metric has a value for the baseline's outputs, but none for the row's."""


@dataclass(frozen=True)
class Answers:
    """A row's outputs, and the classes that it predicts for the scored examples, if any.

    The outputs with `count` rows have one for each example, and the scored examples come first.
    """

    outputs: Sequence[Output]
    count: int
    classes: np.ndarray | None


@dataclass(frozen=True)
class _Scorer:
    """One metric on one row's answers. `arrays` holds what the metric reads.

    `evaluate` takes the indices of some examples, and the factor by which it may repeat them.
    """

    evaluate: Callable[[np.ndarray, int], float]
    arrays: Sequence[np.ndarray]


def score(
    metric: Metric, ours: Answers, theirs: Answers, labels: np.ndarray, weights: np.ndarray
) -> Score:
    """Returns the metric of `ours`, with its paired change from the baseline's `theirs`."""
    new, old = (_scorer(metric, each, labels, weights) for each in (ours, theirs))
    try:
        baseline = _value(old, len(labels))
    except Exception as error:
        raise InputError(
            f"the metric {metric.name} fails on the baseline's outputs ({one_line(error)}); "
            "repair it, or choose another with --metric"
        ) from error
    try:
        value = _value(new, len(labels))
    except Exception as error:
        raise UndefinedScore(
            f"the metric {metric.name} fails on its outputs ({one_line(error)})"
        ) from error
    change = value - baseline
    # A bootstrap cannot see changes that the sample lacks, and 3 in n examples may hide one (the
    # rule of three). Unequal weights lower that n.
    if metric.min_margin:
        margin = metric.min_margin(labels)
    else:
        margin = 3 * np.sum(weights**2) / np.sum(weights) ** 2 * max(1, abs(baseline))
    ends = [change - margin, change + margin, *_bootstrap(new, old, len(labels))]
    if 0 <= value <= 1 and 0 <= baseline <= 1:
        ends = np.clip(ends, -1, 1).tolist()
    return Score(
        value=value,
        change=Interval(value=change, low=digits(min(ends)), high=digits(max(ends))),
        title=metric.title,
        higher_is_better=metric.higher_is_better,
        limit=metric.limit,
    )


def _scorer(metric: Metric, answers: Answers, labels: np.ndarray, weights: np.ndarray) -> _Scorer:
    if (from_classes := metric.from_classes) and (classes := answers.classes) is not None:
        return _Scorer(
            lambda drawn, _: from_classes(labels[drawn], classes[drawn], weights[drawn]), [classes]
        )
    per_example = [len(each) == answers.count for each in answers.outputs]
    arrays = [
        each[: len(labels)] if has_rows else each[:]
        for each, has_rows in zip(answers.outputs, per_example, strict=True)
    ]
    max_rows = MAX_REPEATED_VALUES // max(sum(map(width, arrays)), 1)

    def evaluate(drawn: np.ndarray, repeats: int) -> float:
        if np.ptp(weights) > 0:
            drawn = _repeated(drawn, weights, min(repeats * len(drawn), max_rows))
        outputs = [
            each[drawn] if has_rows else each.copy()
            for each, has_rows in zip(arrays, per_example, strict=True)
        ]
        return metric.function(outputs, labels[drawn])

    return _Scorer(evaluate, arrays)


def _repeated(drawn: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    """Repeats the drawn examples in proportion to their weights, to about `size` in all.

    A metric that takes no weights then sees the classes in the proportions of the whole data.
    Every example stays at least once, so that no rare class disappears.
    """
    drawn = drawn[np.argsort(weights[drawn], kind="stable")]
    totals = np.cumsum(weights[drawn])
    ends = np.round(totals / totals[-1] * max(size, len(drawn))).astype(int)
    return np.repeat(drawn, np.maximum(np.diff(ends, prepend=0), 1))


def _value(scorer: _Scorer, count: int) -> float:
    value = float(scorer.evaluate(np.arange(count), VALUE_REPEATS))
    if not math.isfinite(value):
        raise ValueError(f"it returns {value}")
    return value


def _bootstrap(new: _Scorer, old: _Scorer, count: int) -> list[float]:
    """Returns the ends of a paired percentile bootstrap of the change, or none if nothing changed.

    A metric may be undefined on a resample, as AUC is on a single class, and such resamples are
    left out. SciPy's bootstrap would give no interval at all.
    """
    if count < 2 or all(map(np.array_equal, new.arrays, old.arrays)):
        return []
    affordable = BOOTSTRAP_VALUES // max(sum(each.size for each in new.arrays), 1)
    generator, changes = np.random.default_rng(0), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(min(max(affordable, MIN_RESAMPLES), MAX_RESAMPLES)):
            drawn = generator.integers(count, size=count)
            try:
                ours, theirs = (float(e.evaluate(drawn, RESAMPLE_REPEATS)) for e in (new, old))
            except Exception:
                continue
            if math.isfinite(ours - theirs):
                changes.append(ours - theirs)
    tail = (1 - CONFIDENCE) / 2
    return np.quantile(changes, [tail, 1 - tail]).tolist() if changes else []
