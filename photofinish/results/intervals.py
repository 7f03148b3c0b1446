"""Helpers for the intervals of stored results.

Result files store a figure that has no interval with both bounds equal to it.
"""

from dataclasses import replace

from photofinish.results.schema import Interval, Row


def has_width(interval: Interval) -> bool:
    return interval.low < interval.high


def rule_of_three(count: int) -> float:
    """Returns the share of cases that may differ, at 95%, when none of `count` did."""
    return min(3 / count, 1.0)


def with_quality_intervals(row: Row) -> Row:
    """Widens the quality intervals that earlier releases stored with no width."""
    if (quality := row.quality) is None or quality.examples < 1:
        return row
    margin = rule_of_three(quality.examples)
    if (change := quality.f1_change) and not has_width(change):
        change = replace(change, low=change.value - margin, high=change.value + margin)
    if (rise := quality.perplexity_ratio) and not has_width(rise):
        rise = replace(rise, low=rise.value / (1 + margin), high=rise.value * (1 + margin))
    return replace(row, quality=replace(quality, f1_change=change, perplexity_ratio=rise))
