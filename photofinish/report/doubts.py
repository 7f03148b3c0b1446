"""Lists what a measurement cannot vouch for about its winner."""

import math
import statistics
from collections.abc import Iterator, Sequence

from photofinish.report.disturbances import warnings
from photofinish.report.metrics import estimate_text
from photofinish.report.sections import Section
from photofinish.report.text import listed
from photofinish.report.views import answer_of, ranked_view
from photofinish.results import ranking
from photofinish.results.intervals import rule_of_three
from photofinish.results.schema import KL, Limits, Quality, Row, Score

Z = statistics.NormalDist().inv_cdf(0.975)


def doubts(winner: Row, rows: Sequence[Row], section: Section, p99_limited: bool) -> Iterator[str]:
    quality, view = winner.quality, ranked_view(section)
    yield from dict.fromkeys(winner.warnings)
    yield from (answer_of(section) or view).doubts(winner)
    if section.from_older_log:
        yield "This is an older log: its times have no intervals, and no output was checked."
    elif view.scored and section.random_weights:
        yield f"The weights are random, so nothing vouches for {view.score_title}."
    elif view.scored and quality:
        yield from _doubts_of_quality(winner, section)
        if winner.dataset in ranking.STAND_INS:
            yield f"It ran on {winner.dataset} only; give --data for a real check."
        yield from _doubts_of_rivals(winner, rows, section.limits)
    if p99_limited and winner.latency_ms and winner.latency_ms.p99 is None:
        count = sum(map(len, winner.latency_ms.rounds))
        yield f"{count} calls are too few for a p99, so the slowest stands in; raise --rounds."
    yield from warnings([g for g in section.groups if any(row is winner for row in g.rows)])
    if section.unreadable:
        yield f"{section.unreadable[0]} unreadable example(s) were left out."
    untimed = [row for row in rows if row.status in ("failed", "oom", "timeout")]
    if broken := [row for row in untimed if not row.left_out]:
        names = dict.fromkeys(f"{row.name} ({row.status})" for row in broken)
        yield f"Some rows have no time, and might be faster: {listed(names)}."
    if left_out := [row.name for row in rows if row.left_out]:
        yield (
            f"The time budget left out {len(left_out)} row(s) of "
            f"{listed(dict.fromkeys(left_out))}, which might be faster; raise --time-budget."
        )


def _doubts_of_rivals(winner: Row, rows: Sequence[Row], limits: Limits) -> Iterator[str]:
    """Names the faster rows that miss the agreement limit, but by the estimate keep their F1."""

    def is_promising(row: Row) -> bool:
        loss = row.quality.estimated_loss if row.quality else None
        if not (loss and row.latency_ms and winner.latency_ms):
            return False
        return (
            row.baseline_id == winner.baseline_id
            and row.latency_ms.median < winner.latency_ms.median
            and loss.value <= limits.max_f1_drop
            and ranking.fails_only_agreement(row, limits)
        )

    if names := [row.name for row in rows if is_promising(row)]:
        yield (
            f"With labels, {listed(names)} might win: agreement is below its limit, but the "
            f"estimated loss of F1 is within {limits.max_f1_drop:g}."
        )


def _doubts_of_quality(winner: Row, section: Section) -> Iterator[str]:
    quality, limits = winner.quality, section.limits
    if quality is None or (count := quality.examples) < 1:
        return
    score = quality.deciding
    if quality.beats_chance is False:
        yield (
            "The baseline does not clearly beat guessing, so "
            f"{score.title if score else ranked_view(section).score_title} says little; "
            "check the labels (--label-map) and the preprocessing, or score more examples."
        )
    if quality.cosine is not None and not quality.unchecked:
        if quality.agreement is not None and score is None:
            yield (
                "Nothing shows that the model classifies, so cosine and output error decided; "
                "if it does, give labels or run it with --outputs classes."
            )
        if count < 30:
            yield f"{count} example(s) are too few to vouch for the output error; give more."
    if score and score.change:
        yield from _doubts_of_metric(winner, quality, score, section)
        divergence = quality.scores[KL].change if KL in quality.scores else None
        if divergence and divergence.high > limits.max_kl:
            yield (
                f"{count} tokens are too few to vouch for the KL limit of {limits.max_kl:g}: the "
                f"divergence may be {divergence.high:.4f}."
            )
    elif quality.agreement is not None and quality.cosine is None and not quality.unchecked:
        yield "There are no labels, so agreement with the baseline stands in for F1."
        if (least := _wilson_low(quality.agreement, count)) < limits.min_agreement:
            yield (
                f"{count} examples are too few to vouch for {limits.min_agreement * 100:g}% "
                f"agreement: it may be {least:.1%}."
            )
        if (loss := quality.estimated_loss) and loss.high - limits.max_f1_drop > ranking.ROUNDING:
            yield (
                f"Agreement does not vouch for the F1 limit of {limits.max_f1_drop:g}: by the "
                f"baseline's probabilities, labels may show a loss of {estimate_text(loss.high)}."
            )


def _doubts_of_metric(
    winner: Row, quality: Quality, score: Score, section: Section
) -> Iterator[str]:
    """Says if the deciding metric was scored on too few items to show that it is in its limit."""
    view, count, change = ranked_view(section), quality.examples, score.change
    limit = ranking.metric_limit(str(quality.deciding_name), quality, section.limits)
    too_few = f"{count} {view.scored}s are too few to vouch for the {score.title}"
    if count < view.min_scored:
        yield f"{too_few}; {view.more_data}."
    elif winner.is_baseline:
        if count * limit < 3:
            yield f"{too_few} of any row but the baseline."
    elif change:
        loss = score.loss(change.value)
        measured = max(score.loss(change.low), score.loss(change.high)) - loss
        # Where no prediction changed, up to 3 in as many examples still might (the rule of three).
        margin = max(measured, rule_of_three(count))
        if margin > (room := limit - loss) + ranking.ROUNDING:
            worst = ranking.loss_text(score, loss + margin)
            if score.higher_is_better:
                risk = f"they can hide a loss of {worst}{_needed(count, measured, room)}"
            else:
                risk = f"it may rise by {worst}"
            yield f"{too_few} limit of {ranking.limit_text(score, limit)}: {risk}."


def _needed(count: int, margin: float, room: float) -> str:
    """Estimates how many examples would shrink the `margin` to the `room` below the limit."""
    if room <= ranking.ROUNDING:
        return ""
    needed = 3 / room
    # A bootstrap's margin shrinks with the root of the count, and the rule of three's faster.
    if not math.isclose(margin, rule_of_three(count), rel_tol=1e-3):
        needed = max(needed, count * (margin / room) ** 2)
    return f"; it takes about {float(f'{needed:.2g}'):,.0f}"


def _wilson_low(share: float, count: int) -> float:
    """Returns the low end of Wilson's interval. Importing SciPy would outlast the whole report."""
    half = Z * math.sqrt(max(share * (1 - share), 0) / count + (Z / count) ** 2 / 4)
    return (share + Z**2 / count / 2 - half) / (1 + Z**2 / count)
