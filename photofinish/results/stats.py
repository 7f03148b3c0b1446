"""Turns timing samples into figures with intervals.

Ratios are averaged as logarithms, so that A over B is the exact inverse of B over A.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from photofinish.results.intervals import has_width
from photofinish.results.schema import Final, Interval, Latency, Speedup

Rounds = Sequence[Sequence[float]]

CONFIDENCE = 0.95
# A percentile needs this many samples beyond it.
TAIL_SAMPLES = 5
# Steady differences between two processes of the same code reach this size.
MIN_DIFFERENCE = 0.02
# The pairs of a final disagree if its interval reaches further than this factor from its value.
MAX_FINAL_MARGIN = 1.03
# Ratios are kept to five digits, so even identical ones are known no better than this.
MIN_MARGIN = 1e-4
# Now and then a process is steadily 10% slower, so this share of the pairs is dropped at each end.
# With so few pairs left, the interval covers 95% only if its nominal level is a little higher.
TRIMMED_SHARE, TRIMMED_ALPHA = 0.2, 0.03
# A sequential final looks at its interval after every pair in this range. Each look may be wrong
# with the chance `LOOK_ALPHA`, which keeps the chance that any of them is wrong under 5%.
MIN_SEQUENTIAL_PAIRS, MAX_SEQUENTIAL_PAIRS, LOOK_ALPHA = 3, 14, 0.01
MIN_FUTILE_PAIRS, MIN_TRIMMED_PAIRS = 5, 7
# Two rows are tied once the interval shows that neither is faster by this factor.
TIE = 1.05


def latency(rounds: Rounds, tail_samples: int = TAIL_SAMPLES) -> Latency:
    samples = np.concatenate(rounds)

    def percentile(percent: int) -> float | None:
        enough = len(samples) * (100 - percent) >= 100 * tail_samples
        return digits(np.percentile(samples, percent)) if enough else None

    return Latency(
        median=digits(np.median(samples)),
        p95=percentile(95),
        p99=percentile(99),
        rounds=[[digits(sample, 4) for sample in each] for each in rounds],
    )


def round_ratios(baseline: Rounds, variant: Rounds) -> list[float]:
    return [digits(ratio) for ratio in medians(baseline) / medians(variant)]


def typical_ratio(baseline: Rounds, variant: Rounds) -> float:
    """Returns the mean ratio of the middle half of the rounds, which ignores disturbed rounds."""
    return digits(np.exp(stats.trim_mean(np.log(round_ratios(baseline, variant)), 0.25)))


def ratio_interval(
    ratios: Sequence[float], min_margin: float = MIN_MARGIN, confidence: float = CONFIDENCE
) -> Interval:
    """Returns the geometric mean with Student's interval, at least `min_margin` to each side.

    A single ratio has no interval, which is stored as bounds that equal the value.
    """
    logs = np.log(ratios)
    if len(logs) == 1:
        return _without_interval(logs[0])
    half = stats.t.ppf((1 + confidence) / 2, len(logs) - 1) * logs.std(ddof=1) / len(logs) ** 0.5
    return _around(logs.mean(), half, min_margin)


def amount_interval(amounts: Sequence[float]) -> Interval:
    """Returns the mean of amounts that cannot be negative, with Student's interval."""
    mean, count = float(np.mean(amounts)), len(amounts)
    half = stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * stats.sem(amounts) if count > 1 else 0
    return Interval(value=digits(mean), low=digits(max(mean - half, 0)), high=digits(mean + half))


def share_saved(ratios: Sequence[float]) -> Interval:
    """Returns the share of time that ratios below 1 save, which cannot be less than nothing.

    Where noise puts the mean above 1, the interval keeps its margin and starts from zero.
    """
    left = ratio_interval(ratios)
    value = max(1 - left.value, 0)
    low, high = max(1 - left.high, 0), value + left.value - left.low
    return Interval(value=round(value, 5), low=round(low, 5), high=round(high, 5))


def paired_speedup(baseline: Rounds, variant: Rounds) -> Speedup:
    """Returns the ratio of the two medians, with Student's interval over the rounds' own ratios.

    Drift moves both sides of a round alike, so it does not widen the interval. The interval is
    stretched to the value, should that lie outside it.
    """
    ratios, baseline_ms = round_ratios(baseline, variant), latency(baseline).median
    interval, value = ratio_interval(ratios), digits(baseline_ms / latency(variant).median)
    low, high = (interval.low, interval.high) if has_width(interval) else (value, value)
    return Speedup(
        value=value,
        low=min(low, value),
        high=max(high, value),
        round_ratios=ratios,
        baseline_ms=baseline_ms,
    )


def unpaired_speedup(baseline: Rounds, variant: Rounds, confidence: float = CONFIDENCE) -> Speedup:
    """Returns the speed-up with Welch's interval, for rounds that did not alternate."""
    ours, theirs = np.log(medians(variant)), np.log(medians(baseline))
    change = theirs.mean() - ours.mean()
    if min(len(ours), len(theirs)) == 1:
        interval = _without_interval(change)
    elif np.ptp(ours) == np.ptp(theirs) == 0:
        interval = _around(change, 0)
    else:
        bounds = stats.ttest_ind(theirs, ours, equal_var=False).confidence_interval(confidence)
        interval = _around(change, bounds.high - change)
    return Speedup(**vars(interval), paired=False, baseline_ms=latency(baseline).median)


def across_processes(speedup: Speedup) -> Speedup:
    """Widens an interval over rounds by the difference between processes, which no round shows."""
    if not has_width(speedup):
        return speedup
    margin = np.exp(np.hypot(np.log(speedup.high / speedup.low) / 2, MIN_DIFFERENCE))
    centre, allowance = np.sqrt(speedup.low * speedup.high), np.exp(MIN_DIFFERENCE)
    return replace(
        speedup,
        low=digits(min(centre / margin, speedup.value / allowance)),
        high=digits(max(centre * margin, speedup.value * allowance)),
    )


def ratio_of(first: Interval, second: Interval) -> Interval:
    """Divides two positive estimates whose errors are independent."""
    down = np.hypot(np.log(first.value / first.low), np.log(second.high / second.value))
    up = np.hypot(np.log(first.high / first.value), np.log(second.value / second.low))
    log = np.log(first.value / second.value)
    return _from_logs(log, log - down, log + up)


def disagree(pair_ratios: Sequence[float]) -> bool:
    interval = ratio_interval(pair_ratios)
    return interval.high > MAX_FINAL_MARGIN * interval.value


def trimmed_interval(ratios: Sequence[float], alpha: float = TRIMMED_ALPHA) -> Interval:
    limits = (TRIMMED_SHARE, TRIMMED_SHARE)
    bounds = stats.mstats.trimmed_mean_ci(np.log(ratios), limits, alpha=alpha)
    return _around(np.mean(bounds), np.ptp(bounds) / 2)


def repeated_interval(pair_ratios: Sequence[float]) -> Interval:
    """Returns an interval that covers 95% although it is looked at after every pair.

    Every look has the same nominal level, as in Pocock's group sequential test.
    """
    if len(pair_ratios) >= MIN_TRIMMED_PAIRS:
        return trimmed_interval(pair_ratios, LOOK_ALPHA)
    return ratio_interval(pair_ratios, confidence=1 - LOOK_ALPHA)


def is_settled(final: Final) -> bool:
    """Tells whether a sequential final has a winner, is a clear tie, or can gain nothing more."""
    tied = final.low > 1 / TIE and final.high < TIE
    used_up = len(final.pair_ratios) >= MAX_SEQUENTIAL_PAIRS
    return bool(final.winner) or tied or used_up or _is_futile(final.pair_ratios)


def _is_futile(pair_ratios: Sequence[float]) -> bool:
    """Tells whether the pairs differ so much that even the last one would settle nothing.

    The most distant pair is left out, since one odd process does not make the machine noisy.
    """
    if len(pair_ratios) < MIN_FUTILE_PAIRS:
        return False
    logs = np.log(pair_ratios)
    logs = np.delete(logs, np.abs(logs - np.median(logs)).argmax())
    quantile = stats.t.ppf(1 - LOOK_ALPHA / 2, MAX_SEQUENTIAL_PAIRS - 1)
    last_margin = quantile * logs.std(ddof=1) / MAX_SEQUENTIAL_PAIRS**0.5
    return bool(last_margin > max(abs(logs.mean()), np.log(TIE)))


def decide_final(first: str, second: str, pair_ratios: list[float], interval: Interval) -> Final:
    if not has_width(interval):
        winner = None
    elif interval.low > 1 and interval.value >= 1 + MIN_DIFFERENCE:
        winner = first
    elif interval.high < 1 and 1 / interval.value >= 1 + MIN_DIFFERENCE:
        winner = second
    else:
        winner = None
    return Final(
        **vars(interval), first=first, second=second, pair_ratios=pair_ratios, winner=winner
    )


def digits(value: float | np.floating, significant: int = 5) -> float:
    return float(f"{value:.{significant}g}")


def medians(rounds: Rounds) -> np.ndarray:
    return np.array([np.median(each) for each in rounds])


def _around(log: float, half_width: float, min_margin: float = MIN_MARGIN) -> Interval:
    half_width = max(half_width, np.log1p(max(min_margin, MIN_MARGIN)))
    return _from_logs(log, log - half_width, log + half_width)


def _without_interval(log: float) -> Interval:
    return _from_logs(log, log, log)


def _from_logs(*logs: float) -> Interval:
    value, low, high = (digits(ratio) for ratio in np.exp(logs))
    return Interval(value=value, low=low, high=high)
