"""Post-training calibration, whatever the runtime: ranges of tensors, and a choice of settings."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.stats import entropy

from photofinish import Unavailable
from photofinish.quality.distances import output_error
from photofinish.results.stats import digits

BATCH_SIZE = 8
BINS = 2048
LEVELS = 128
PERCENTILE = 99.999
# The output error at which classifiers start to lose F1. Past it, fragile layers are spared.
ERROR_GOAL = 0.2
SPARED_SHARES = (0.125, 0.25, 0.5)
# Sparing costs speed, and clipping may only suit these few examples, so each must gain this much.
WORTHWHILE = 0.8


@dataclass(frozen=True)
class Observed:
    """A tensor's extremes, and a histogram of its magnitudes other than zero."""

    low: float
    high: float
    counts: list[int]

    @property
    def peak(self) -> float:
        return max(-self.low, self.high) or 1.0

    def bounds(self, method: str) -> tuple[float, float]:
        limit = self.limit(method)
        return max(self.low, -limit), min(self.high, limit)

    def limit(self, method: str) -> float:
        """The magnitude at which values are clipped."""
        if method == "min-max" or not any(self.counts):
            return self.peak
        if method == "percentile":
            return self.magnitude(PERCENTILE)
        return self.peak * _least_divergent_bins(np.array(self.counts, float)) / BINS

    def magnitude(self, percentile: float) -> float:
        totals = np.cumsum(self.counts)
        return self.peak * float(np.searchsorted(totals, totals[-1] * percentile / 100) + 1) / BINS

    @property
    def fragility(self) -> float:
        """How far outliers stretch the range past the usual values, which lose their levels."""
        return self.peak / self.magnitude(50)


@dataclass(frozen=True)
class Setting:
    """How ranges are clipped, and the tensors whose layers stay in floating point."""

    method: str
    spared: frozenset[str] = frozenset()


def observe(tensors: Callable[[], Iterable[tuple[str, torch.Tensor]]]) -> dict[str, Observed]:
    """Goes through the named tensors twice: for their extremes, then for their histograms."""
    extremes: dict[str, Observed] = {}
    for name, tensor in tensors():
        low, high = (float(each) for each in tensor.aminmax())
        if not math.isfinite(low + high):
            raise Unavailable(f"{name} is not finite on the calibration examples, so has no range")
        seen = extremes.get(name, Observed(0.0, 0.0, []))
        extremes[name] = Observed(min(low, seen.low), max(high, seen.high), [])
    counts = dict.fromkeys(extremes, torch.zeros(BINS, dtype=torch.int64))
    for name, tensor in tensors():
        peak = extremes[name].peak
        found = tensor.float().abs().histc(BINS, min=peak * 1e-9, max=peak)
        counts[name] = counts[name] + found.long().cpu()
    return {
        name: Observed(each.low, each.high, counts[name].tolist())
        for name, each in extremes.items()
    }


def choose(
    methods: Sequence[str],
    inputs: Mapping[str, Observed],
    simulate: Callable[[Setting], np.ndarray],
    reference: np.ndarray,
    layers: Collection[frozenset[str]],
) -> tuple[Setting, dict[str, Any]]:
    """The setting whose outputs on the calibration examples are nearest, and its facts.

    `inputs` are those of the layers to quantize, and `layers` has the names that each needs in
    8 bits. Nothing here sees a scored example.
    """
    errors: dict[Setting, float] = {}

    def error(setting: Setting) -> float:
        if setting not in errors:
            found = output_error(simulate(setting), reference)
            errors[setting] = found if math.isfinite(found) else 1e9
        return errors[setting]

    plain = Setting(methods[0])
    best = min(map(Setting, methods), key=error)
    if error(best) > WORTHWHILE * error(plain):
        best = plain
    for share in SPARED_SHARES:
        if error(best) <= ERROR_GOAL:
            break
        trial = Setting(best.method, _most_fragile(inputs, layers, share))
        if error(trial) <= WORTHWHILE * error(best):
            best = trial
    return best, {
        "quantization": "static",
        "calibration": best.method,
        "calibration_error": digits(error(best), 3),
        "settings_tried": len(errors),
        "spared_inputs": len(best.spared),
    }


def _most_fragile(
    inputs: Mapping[str, Observed], layers: Collection[frozenset[str]], share: float
) -> frozenset[str]:
    """As many as leave that share of the layers in floating point. One can hold several there."""
    spared: frozenset[str] = frozenset()
    for name in sorted(inputs, key=lambda name: -inputs[name].fragility):
        more = spared | {name}
        if sum(not more.isdisjoint(each) for each in layers) > share * len(layers) + 0.25:
            break
        spared = more
    return spared


def _least_divergent_bins(counts: np.ndarray) -> int:
    """How many bins to keep, so that the clipped and rounded distribution stays most like it."""
    counts[0] = counts[1]

    def divergence(bins: int) -> float:
        clipped = counts[:bins].copy()
        clipped[-1] += counts[bins:].sum()
        level, filled = np.arange(bins) * LEVELS // bins, clipped > 0
        mean = np.bincount(level, counts[:bins]) / np.bincount(level, filled).clip(min=1)
        return entropy(clipped, mean[level] * filled + 1e-9)

    return min(range(BINS, LEVELS - 1, -32), key=divergence)
