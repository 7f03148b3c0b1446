"""Puts a paired bootstrap interval on a metric's change, and tests a metric against chance."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from photofinish.errors import InputError, one_line
from photofinish.results.schema import Interval, Score
from photofinish.results.stats import CONFIDENCE, digits

MIN_RESAMPLES, MAX_RESAMPLES = 200, 1000
SHUFFLES = 3
# A baseline beats chance if no more than this share of its resamples is as bad as chance.
CHANCE_TAIL = 0.01
# With fewer units than this, the resamples are too much alike to show that.
MIN_UNITS = 8
# A relative change is stored as a ratio, which must stay above zero.
MIN_RATIO = 1e-4


class UndefinedScore(Exception):
    """A metric has a value for the baseline's outputs, but none for the row's."""


class Described(Protocol):
    """What a score records of its metric."""

    @property
    def name(self) -> str: ...
    @property
    def title(self) -> str: ...
    @property
    def higher_is_better(self) -> bool: ...
    @property
    def limit(self) -> float: ...


@dataclass(frozen=True)
class Tally:
    """One metric on one row. `of` gives its value on some of the `units`, by their indices.

    A unit is whatever is drawn as a whole, such as a sentence or a query. `whole` replaces `of` for
    the value on all units. `reads` holds the arrays that the value depends on. If two tallies have
    equal ones, they need no bootstrap.
    """

    units: int
    of: Callable[[np.ndarray], float]
    whole: Callable[[], float] | None = None
    resamples: int = MAX_RESAMPLES
    reads: Sequence[np.ndarray] = ()

    def value(self) -> float:
        value = float(self.whole() if self.whole else self.of(np.arange(self.units)))
        if not math.isfinite(value):
            raise ValueError(f"it returns {value}")
        return value


def mean_of(values: Sequence[float]) -> Tally:
    """Tallies a metric that is the mean of a value for each unit."""
    array = np.array(values, float)
    return Tally(len(array), lambda drawn: array[drawn].mean(), reads=[array])


def ratio_of(numerators: Sequence[float], denominators: Sequence[float]) -> Tally:
    """Tallies a metric that divides two sums over the units."""
    above, below = np.array(numerators, float), np.array(denominators, float)
    return Tally(len(above), lambda at: above[at].sum() / below[at].sum(), reads=[above, below])


def paired_score(
    metric: Described,
    ours: Callable[[], Tally],
    theirs: Callable[[], Tally],
    min_margin: float | None = None,
    worth: float | None = None,
    relative: bool = False,
) -> Score:
    """Returns the metric of a row, with its change from that of the baseline, `theirs`.

    A bootstrap cannot see changes that the sample lacks, and 3 in n units may hide one (the rule of
    three). `worth` is an effective sample size to use for n, and `min_margin` replaces the rule.
    """
    try:
        baseline = (old := theirs()).value()
    except Exception as error:
        raise InputError(
            f"the metric {metric.name} fails on the baseline's outputs ({one_line(error)}); "
            "repair it or the labels, or choose another with --metric"
        ) from error
    try:
        value = (new := ours()).value()
    except Exception as error:
        raise UndefinedScore(
            f"the metric {metric.name} fails on its outputs ({one_line(error)})"
        ) from error
    if min_margin is None:
        min_margin = 3 / (worth or old.units) * max(0 if relative else 1, abs(baseline))
    change = value - baseline
    ends = np.array([change, change - min_margin, change + min_margin, *_bootstrap(new, old)])
    if relative:
        ends = np.maximum(ends / max(abs(baseline), 1e-12), MIN_RATIO - 1)
    elif 0 <= value <= 1 and 0 <= baseline <= 1:
        ends = np.clip(ends, -1, 1)
    return Score(
        value=value,
        change=Interval(value=float(ends[0]), low=digits(ends.min()), high=digits(ends.max())),
        title=metric.title,
        higher_is_better=metric.higher_is_better,
        limit=metric.limit,
        relative=relative,
    )


def beats_chance(metric: Described, tally: Callable[[np.ndarray], Tally], count: int) -> bool:
    """Tells whether a metric is clearly better than it is for shuffled answers.

    `tally` takes a permutation of the `count` answers against their labels. A metric that cannot
    tell shuffled answers from real ones cannot show that a variant has lost anything either.
    """
    generator, sign = np.random.default_rng(0), 1 if metric.higher_is_better else -1
    try:
        with warnings.catch_warnings(action="ignore"):
            shuffled = [tally(generator.permutation(count)).value() for _ in range(SHUFFLES)]
    except Exception:
        return False
    if (real := tally(np.arange(count))).units < MIN_UNITS:
        return False
    leads = [sign * (each - np.mean(shuffled)) for (each,) in _resampled([real], MIN_RESAMPLES)]
    return bool(leads and np.quantile(leads, CHANCE_TAIL) > 0)


def _bootstrap(new: Tally, old: Tally) -> list[float]:
    """Returns the ends of a percentile bootstrap of the change, or none if nothing changed."""
    alike = len(new.reads) == len(old.reads) > 0 and all(map(np.array_equal, new.reads, old.reads))
    if old.units < 2 or alike:
        return []
    changes = [ours - theirs for ours, theirs in _resampled([new, old], new.resamples)]
    tail = (1 - CONFIDENCE) / 2
    return np.quantile(changes, [tail, 1 - tail]).tolist() if changes else []


def _resampled(tallies: Sequence[Tally], resamples: int) -> Iterator[list[float]]:
    """Yields the tallies' values on each resample.

    A metric may be undefined on a resample, as AUC is on a single class, and such resamples are
    left out. SciPy's bootstrap would give no interval at all.
    """
    generator, count = np.random.default_rng(0), tallies[0].units
    for _ in range(resamples):
        drawn = generator.integers(count, size=count)
        try:
            with warnings.catch_warnings(action="ignore"):
                values = [float(each.of(drawn)) for each in tallies]
        except Exception:
            continue
        if all(map(math.isfinite, values)):
            yield values
