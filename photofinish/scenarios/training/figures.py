"""Judges a training row by its losses, and computes its figures from its times."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from photofinish.measure.jobs import Outputs, Timed
from photofinish.results import stats
from photofinish.results.schema import PHASES, Interval, Memory, Quality, Rank, Row, Scaling

CHECKED_STEPS = 6
# On average, a variant's losses may differ from the baseline's by the sum of three terms: a share
# of the first loss, a share of the baseline's range, and a multiple of the noise from dropout.
OF_FIRST, OF_MOVE, OF_NOISE = 0.02, 0.25, 3


class RankTimes(NamedTuple):
    """One rank's step times with and without communication, from alternating turns."""

    host: str
    together_ms: list[float]
    alone_ms: list[float]
    memory: Memory


def judge(outputs: Outputs, baseline: Outputs, _: Outputs) -> tuple[Quality, str | None]:
    """Compares a row's losses with the baseline's.

    A row whose baseline does not fit is given its own outputs, and only has to stay finite.
    """
    losses, theirs = outputs[0][:].astype(float), baseline[0][:].astype(float)
    shown = [stats.digits(loss) if math.isfinite(loss) else None for loss in losses]
    quality = Quality(examples=len(losses), losses=shown)
    if None in shown:
        return quality, f"its loss is not finite from step {shown.index(None) + 1} on"
    if outputs is baseline:
        return quality, None
    distance, scale = np.abs(losses - theirs).mean(), abs(theirs[0]) or 1.0
    allowed = OF_FIRST * scale + OF_MOVE * np.ptp(theirs) + OF_NOISE * baseline[1][:].max()
    quality = replace(quality, output_error=stats.digits(distance / scale, 3))
    if distance <= allowed:
        return quality, None
    return quality, (
        f"its loss parts from the baseline's: in {len(losses)} steps on one batch it goes from "
        f"{losses[0]:.4g} to {losses[-1]:.4g}, and the baseline's from {theirs[0]:.4g} to "
        f"{theirs[-1]:.4g}"
    )


def figures(row: Row, timed: Timed, _: Timed | None) -> Row:
    rate, tokens, epoch = row.throughput or 0, *map(row.params.get, ("tokens", "epoch_samples"))
    return replace(
        _with_ranks(row, timed.extra) if timed.extra else row,
        phases_ms=_phases_ms(timed),
        tokens_per_s=tokens and stats.digits(rate * tokens),
        epoch_s=epoch and stats.digits(epoch / rate),
    )


def with_efficiency(row: Row, alone: Row) -> Row:
    """Adds the scaling efficiency of a distributed row, against its row on one device.

    Both were timed in turns with the same baseline, so their speed-ups can be divided.
    """
    if not (row.scaling and row.speedup and alone.speedup and alone.status == "ok"):
        return row
    value = row.speedup.value / alone.speedup.value / row.processes
    margins = (math.log(each.high / each.value) for each in (row.speedup, alone.speedup))
    margin = math.exp(math.hypot(*margins))
    value, low, high = (stats.digits(value * each, 4) for each in (1, 1 / margin, margin))
    efficiency = Interval(value=value, low=low, high=high)
    return replace(row, scaling=replace(row.scaling, efficiency=efficiency))


def _with_ranks(row: Row, rank_times: list[RankTimes]) -> Row:
    """Adds each rank's figures, and replaces rank 0's memory with the largest of any rank."""
    memories = [row.memory_mb or Memory(), *(each.memory for each in rank_times[1:])]
    ranks = [
        Rank(host=each.host, alone_ms=stats.digits(np.median(each.alone_ms), 4), memory_mb=memory)
        for each, memory in zip(rank_times, memories, strict=True)
    ]
    slowest = max(range(len(ranks)), key=lambda rank: ranks[rank].alone_ms)
    _, together_ms, alone_ms, _ = rank_times[slowest]
    exposed = stats.share_saved(np.divide(alone_ms, together_ms).tolist())
    scaling = Scaling(
        exposed_ms=stats.digits(exposed.value * row.latency_ms.median if row.latency_ms else 0, 4),
        exposed_share=exposed,
        slowest_rank=slowest,
        ranks=ranks,
    )
    largest = max(memories, key=lambda each: each.process_peak or each.max_allocated or 0)
    return replace(row, scaling=scaling, memory_mb=largest)


def _phases_ms(timed: Timed) -> dict[str, float]:
    """Averages each phase over the middle half of the calls, where the median step lies."""
    calls = np.concatenate(
        [
            np.reshape(gaps, (len(calls_ms), -1, len(PHASES))).mean(axis=1)
            for calls_ms, gaps in zip(timed.calls_ms, timed.gaps_ms, strict=True)
        ]
    )
    ranked, quarter = calls[calls.sum(axis=1).argsort()], len(calls) // 4
    means_ms = ranked[quarter : len(calls) - quarter].mean(axis=0)
    return {name: stats.digits(each, 4) for name, each in zip(PHASES, means_ms, strict=True)}
