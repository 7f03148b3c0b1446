"""Finds the fewest layers to keep in floating point, so that 8 bits stay within an error limit.

Each layer's rounding adds its own share to the squared output error. The layers are ranked by that
share over their multiply-adds, which stand for the time that 8 bits save. The search is bounded by
counts and not by a clock, so that building a row again gives the same layers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from photofinish.results.stats import digits

from .calibration import BATCH_SIZE
from .trials import MAX_ERROR_RATIO, Trial

RANKING_BATCHES = 2
# Ranking gets as many trials as fit in this many multiply-adds, within these bounds.
RANKING_WORK, MIN_RANKING_TRIALS, MAX_RANKING_TRIALS = 4e12, 6, 20
MAX_STEPS = 4
# With more of its work in floating point, a variant would hardly be faster than one in 16 bits.
MAX_FLOAT_SHARE = 0.5

# This runs the model with the given layers in floating point, on some first batches or on all.
Run = Callable[[frozenset[str], int | None], Trial]


@dataclass(frozen=True)
class Step:
    """One setting on the way, under a description of what it changed."""

    change: str
    trial: Trial


def search(
    work: Mapping[str, float], run: Run, first_steps: Sequence[Step], max_error: float
) -> tuple[Step, dict[str, Any]]:
    """Go on from the best of the first steps, and return the chosen step with facts about all.

    `work` has each layer's multiply-adds for an example, in the order that the layers run.
    """
    start = min(step.trial.error for step in first_steps)
    steps = [*first_steps, *_further_steps(work, run, start, max_error)]
    chosen = _chosen_step(steps, max_error)
    return chosen, _facts(steps, chosen, work, max_error)


def _further_steps(
    work: Mapping[str, float], run: Run, error: float, max_error: float
) -> list[Step]:
    """Return steps with ever more layers in floating point, until one is within the limit."""
    if error <= max_error or len(work) < 2:
        return []
    harm = _harm_by_layer(work, run)
    # A layer that is nearly free in floating point must not rank first for a trace of harm.
    floor = sum(work.values()) / len(work) / 10
    ranked = sorted(work, key=lambda name: -harm[name] / max(work[name], floor))
    shares = np.cumsum([work[name] for name in ranked]) / sum(work.values())
    harm_left = np.cumsum([0, *(harm[name] for name in reversed(ranked))])[::-1]
    most = int(np.searchsorted(shares, MAX_FLOAT_SHARE, side="right"))
    steps: list[Step] = []
    count = 0
    while error > max_error and count < most and len(steps) < MAX_STEPS:
        # Aim at the limit, but look halfway first if that is far, for a knee to fall back on.
        aim = max(max_error, error / 2) if len(steps) < MAX_STEPS - 1 else max_error
        enough = harm_left[count + 1 : most + 1] <= harm_left[count] * (aim / error) ** 2
        count = count + 1 + int(enough.argmax()) if enough.any() else most
        trial = run(frozenset(ranked[:count]), None)
        steps.append(Step(f"{len(trial.float_layers)} in floating point", trial))
        error = trial.error
    return steps


def _chosen_step(steps: Sequence[Step], max_error: float) -> Step:
    """Return the first step within the limit, or else the last that was worth its cost."""
    best = steps[0]
    for step in steps:
        if step.trial.error <= max_error:
            return step
        if (
            step.trial.error
            <= (MAX_ERROR_RATIO if step.trial.float_layers else 1) * best.trial.error
        ):
            best = step
    return best


def _facts(
    steps: Sequence[Step], chosen: Step, work: Mapping[str, float], max_error: float
) -> dict[str, Any]:
    def described(step: Step) -> dict[str, Any]:
        share = 1 - sum(work[name] for name in step.trial.float_layers) / (sum(work.values()) or 1)
        return {
            "change": step.change,
            "work_share": round(share, 3),
            "error": digits(step.trial.error, 3),
            "speed": step.trial.speed and digits(step.trial.speed, 2),
            "chosen": step is chosen,
        }

    return {
        "calibration_error": digits(chosen.trial.error, 3),
        "max_calibration_error": digits(max_error, 3),
        "float_layers": list(chosen.trial.float_layers),
        "quantization_steps": list(map(described, steps)),
    }


def _harm_by_layer(work: Mapping[str, float], run: Run) -> dict[str, float]:
    """Estimate each layer's squared error, by quantizing only a run of neighbouring layers.

    The most harmful run is halved again and again, so a few trials single out the worst layers.
    """

    def harm_of(layers: tuple[str, ...]) -> float:
        return run(frozenset(work) - set(layers), RANKING_BATCHES).error ** 2

    affordable = RANKING_WORK / (max(sum(work.values()), 1) * RANKING_BATCHES * BATCH_SIZE)
    trials = int(np.clip(affordable, MIN_RANKING_TRIALS, MAX_RANKING_TRIALS))
    runs = {tuple(work): 0.0}
    while trials >= 2 and (divisible := [each for each in runs if len(each) > 1]):
        whole = runs.pop(worst := max(divisible, key=runs.__getitem__))
        first, second = worst[: len(worst) // 2], worst[len(worst) // 2 :]
        runs[first] = harm_of(first)
        # The rest is the second half's, unless it is small enough to be mere noise.
        is_known = runs[first] < whole / 2
        runs[second] = whole - runs[first] if is_known else harm_of(second)
        trials -= 1 if is_known else 2
    return {name: harm / len(layers) for layers, harm in runs.items() for name in layers}
