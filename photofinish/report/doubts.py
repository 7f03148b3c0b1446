"""What a measurement cannot vouch for about its winner."""

import math
import statistics
from collections.abc import Iterator, Sequence

from photofinish.report.disturbances import warnings
from photofinish.report.sections import Section
from photofinish.report.text import listed
from photofinish.report.views import ranked_view
from photofinish.results import ranking
from photofinish.results.intervals import rule_of_three
from photofinish.results.schema import Row

Z = statistics.NormalDist().inv_cdf(0.975)
MIN_TOKENS = 64


def doubts(winner: Row, rows: Sequence[Row], section: Section, p99_limited: bool) -> Iterator[str]:
    params, quality, race = winner.params, winner.quality, ranked_view(section)
    yield from dict.fromkeys(winner.warnings)
    yield from race.doubts(winner)
    if section.from_older_log:
        yield "This is an older log: its times have no intervals, and no output was checked."
    elif race.scored and section.random_weights:
        yield f"The weights are random, so nothing vouches for {race.score}."
    elif race.scored and quality:
        yield from _doubts_of_quality(winner, section)
        if params.get("dataset") in ranking.STAND_INS:
            yield f"It ran on {params['dataset']} only; give --data for a real check."
    if p99_limited and winner.latency_ms and winner.latency_ms.p99 is None:
        count = sum(map(len, winner.latency_ms.rounds))
        yield f"{count} calls are too few for a p99, so the slowest stands in; raise --rounds."
    yield from warnings([h for h in section.groups if any(row is winner for row in h.rows)])
    if section.unreadable:
        yield f"{section.unreadable[0]} unreadable example(s) were left out."
    if broken := [row for row in rows if row.status in ("failed", "oom", "timeout")]:
        names = dict.fromkeys(f"{row.name} ({row.status})" for row in broken)
        yield f"Some rows have no time, and might be faster: {listed(names)}."


def _doubts_of_quality(winner: Row, section: Section) -> Iterator[str]:
    quality, limits = winner.quality, section.limits
    if quality is None or (count := quality.examples) < 1:
        return
    if rise := quality.perplexity_ratio:
        if count < MIN_TOKENS:
            yield f"{count} tokens are too few to vouch for the perplexity; give a longer text."
        elif (
            not winner.is_baseline and rise.high - 1 > limits.max_perplexity_rise + ranking.ROUNDING
        ):
            yield (
                f"{count} tokens are too few to vouch for the perplexity limit of "
                f"{limits.max_perplexity_rise * 100:g}%: it may rise by {rise.high - 1:.1%}."
            )
        return
    if quality.beats_chance is False:
        yield (
            "The baseline does not clearly beat guessing, so F1 says little; check the labels "
            "(--label-map) and the preprocessing, or score more examples."
        )
    if quality.cosine is not None and not quality.unchecked:
        if quality.agreement is not None and quality.f1 is None:
            yield (
                "Nothing shows that the model classifies, so cosine and output error decided; "
                "if it does, give labels or run it with --outputs classes."
            )
        if count < 30:
            yield f"{count} example(s) are too few to vouch for the output error; give more."
    if (change := quality.f1_change) and winner.is_baseline:
        if count * limits.max_f1_drop < 3:
            yield f"{count} examples are too few to vouch for the F1 of any row but the baseline."
    elif change:
        # Where no prediction changed, up to 3 in as many examples still might (the rule of three).
        margin = max(change.value - change.low, rule_of_three(count))
        if margin > (room := limits.max_f1_drop + change.value) + ranking.ROUNDING:
            needed = _needed(count, change.value - change.low, room)
            yield (
                f"{count} examples are too few to vouch for the F1 limit of "
                f"{limits.max_f1_drop:g}: they can hide a loss of {margin - change.value:.4f}"
                f"{needed}."
            )
    elif quality.agreement is not None and quality.cosine is None and not quality.unchecked:
        yield "There are no labels, so agreement with the baseline stands in for F1."
        if (least := _wilson_low(quality.agreement, count)) < limits.min_agreement:
            yield (
                f"{count} examples are too few to vouch for {limits.min_agreement * 100:g}% "
                f"agreement: it may be {least:.1%}."
            )


def _needed(count: int, margin: float, room: float) -> str:
    if room <= ranking.ROUNDING:
        return ""
    needed = 3 / room
    # A bootstrap's margin shrinks with the root of the count, and the rule of three's faster.
    if not math.isclose(margin, rule_of_three(count), rel_tol=1e-3):
        needed = max(needed, count * (margin / room) ** 2)
    return f"; it takes about {float(f'{needed:.2g}'):,.0f}"


def _wilson_low(share: float, count: int) -> float:
    """Written out, since importing SciPy would take longer than the whole report."""
    half = Z * math.sqrt(max(share * (1 - share), 0) / count + (Z / count) ** 2 / 4)
    return (share + Z**2 / count / 2 - half) / (1 + Z**2 / count)
