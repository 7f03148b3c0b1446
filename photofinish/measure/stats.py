"""From samples to figures. Ratios are averaged as logarithms, so A over B mirrors B over A."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from photofinish.results import Final, Interval, Latency, Speedup

Rounds = Sequence[Sequence[float]]

CONFIDENCE = 0.95
# A percentile needs this many samples beyond it.
TAIL_SAMPLES = 5
# Steady differences between two processes of the same code reach this size.
LEAST_DIFFERENCE = 0.02
WIDEST_FINAL = 1.03
# Now and then a process is steadily a tenth slower, so this share of the pairs goes at each end.
# With so few left, the interval covers 95% only if it is asked for a little more.
TRIMMED_SHARE, TRIMMED_ALPHA = 0.2, 0.03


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


def typical_ratio(baseline: Rounds, variant: Rounds) -> float:
    """The mean of the middle half of the rounds, so that a disturbed turn does not count."""
    return digits(np.exp(stats.trim_mean(np.log(round_ratios(baseline, variant)), 0.25)))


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


def across_processes(speedup: Speedup) -> Speedup:
    """Adds to an interval over rounds what no round shows: how fresh processes would differ."""
    if speedup.low == speedup.high:
        return speedup
    margin = np.exp(np.hypot(np.log(speedup.high / speedup.low) / 2, LEAST_DIFFERENCE))
    return replace(speedup, low=digits(speedup.value / margin), high=digits(speedup.value * margin))


def disagree(pair_ratios: Sequence[float]) -> bool:
    interval = ratio_interval(pair_ratios)
    return interval.high > WIDEST_FINAL * interval.value


def decide_final(first: str, second: str, pair_ratios: list[float], trimmed: bool = False) -> Final:
    interval = ratio_interval(pair_ratios)
    if trimmed:
        limits = (TRIMMED_SHARE, TRIMMED_SHARE)
        bounds = stats.mstats.trimmed_mean_ci(np.log(pair_ratios), limits, alpha=TRIMMED_ALPHA)
        interval = _from_logs(np.mean(bounds), *bounds)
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
