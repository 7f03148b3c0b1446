"""A training row's verdict from its losses, and its figures from its times."""

import math
from dataclasses import replace

import numpy as np

from photofinish.measure import stats
from photofinish.measure.jobs import Outputs, Timed
from photofinish.results import PHASES, Quality, Row

CHECKED_STEPS = 6
# A variant's losses may lie this far from the baseline's, on average: a share of the first loss,
# a share of how far the baseline's has moved, and a multiple of what dropout does to it.
OF_FIRST, OF_MOVE, OF_NOISE = 0.02, 0.25, 3


def judge(outputs: Outputs, baseline: Outputs, _: Outputs) -> tuple[Quality, str | None]:
    """A row whose baseline does not fit is given its own outputs, and only has to stay finite."""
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
        row,
        phases_ms=_phases_ms(timed),
        tokens_per_s=tokens and stats.digits(rate * tokens),
        epoch_s=epoch and stats.digits(epoch / rate),
    )


def _phases_ms(timed: Timed) -> dict[str, float]:
    """Their means over the middle half of the calls, which is where the median step lies."""
    calls = np.concatenate(
        [
            np.reshape(gaps, (len(calls_ms), -1, len(PHASES))).mean(axis=1)
            for calls_ms, gaps in zip(timed.calls_ms, timed.gaps_ms, strict=True)
        ]
    )
    ranked, quarter = calls[calls.sum(axis=1).argsort()], len(calls) // 4
    means_ms = ranked[quarter : len(calls) - quarter].mean(axis=0)
    return {name: stats.digits(each, 4) for name, each in zip(PHASES, means_ms, strict=True)}
