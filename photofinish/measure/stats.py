"""From samples to figures. Ratios are averaged as logarithms, so A over B mirrors B over A."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from photofinish.results import Final, Interval, Latency, Speedup

Rounds = Sequence[Sequence[float]]

CONFIDENCE = 0.95
# A percentile needs this many samples beyond it.
TAIL_SAMPLES = 5
# Steady differences between two processes of the same code reach this size.
LEAST_DIFFERENCE = 0.02


def latency(rounds: Rounds) -> Latency:
    samples = np.concatenate(rounds)

    def percentile(percent: int) -> float | None:
        enough = len(samples) * (100 - percent) >= 100 * TAIL_SAMPLES
        return digits(np.percentile(samples, percent)) if enough else None

    return Latency(
        median=digits(np.median(samples)),
        p95=percentile(95),
        p99=percentile(99),
        rounds=[[digits(sample, 4) for sample in each] for each in rounds],
    )


def round_ratios(baseline: Rounds, variant: Rounds) -> list[float]:
    return [digits(ratio) for ratio in medians(baseline) / medians(variant)]


def ratio_interval(ratios: Sequence[float]) -> Interval:
    """The geometric mean, with Student's interval. One ratio has none."""
    logs, half = np.log(ratios), 0.0
    if len(logs) > 1:
        half = stats.t.ppf((1 + CONFIDENCE) / 2, len(logs) - 1) * stats.sem(logs)
    return _from_logs(logs.mean(), logs.mean() - half, logs.mean() + half)


def paired_speedup(baseline: Rounds, variant: Rounds) -> Speedup:
    ratios = round_ratios(baseline, variant)
    interval = ratio_interval(ratios)
    return Speedup(**vars(interval), round_ratios=ratios, baseline_ms=latency(baseline).median)


def unpaired_speedup(baseline: Rounds, variant: Rounds, confidence: float = CONFIDENCE) -> Speedup:
    """Welch's interval, for rounds that did not take turns."""
    ours, theirs = np.log(medians(variant)), np.log(medians(baseline))
    bounds = [change := theirs.mean() - ours.mean()] * 2
    if min(len(ours), len(theirs)) > 1:
        bounds = stats.ttest_ind(theirs, ours, equal_var=False).confidence_interval(confidence)
    interval = _from_logs(change, *bounds)
    return Speedup(**vars(interval), paired=False, baseline_ms=latency(baseline).median)


def decide_final(first: str, second: str, pair_ratios: list[float]) -> Final:
    interval = ratio_interval(pair_ratios)
    winner = None
    if interval.low > 1 and interval.value >= 1 + LEAST_DIFFERENCE:
        winner = first
    elif interval.high < 1 and 1 / interval.value >= 1 + LEAST_DIFFERENCE:
        winner = second
    return Final(
        **vars(interval), first=first, second=second, pair_ratios=pair_ratios, winner=winner
    )


def digits(value: float | np.floating, significant: int = 5) -> float:
    return float(f"{value:.{significant}g}")


def medians(rounds: Rounds) -> np.ndarray:
    return np.array([np.median(each) for each in rounds])


def _from_logs(*logs: float) -> Interval:
    value, low, high = (digits(ratio) for ratio in np.exp(logs))
    return Interval(value=value, low=low, high=high)
