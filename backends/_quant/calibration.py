"""Post-training calibration for every runtime: the ranges of tensors.

ONNX Runtime and ModelOpt have calibrators too, and TensorRT 11 has none. We have our own so that
one calibration step serves every INT8 runtime, whether it starts from ONNX or from a PyTorch
module. `settings.py` chooses among the ways of clipping these ranges.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import rel_entr

from photofinish import Unavailable

BATCH_SIZE = 8
BINS = 2048
LEVELS = 128
PERCENTILE = 99.999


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
        """Return the magnitude at which this method clips values."""
        if method == "min-max" or not any(self.counts):
            return self.peak
        if method == "percentile":
            return self.magnitude(PERCENTILE)
        return self._entropy_limit

    @functools.cached_property
    def _entropy_limit(self) -> float:
        return self.peak * _least_divergent_bins(np.array(self.counts, float)) / BINS

    def magnitude(self, percentile: float) -> float:
        totals = np.cumsum(self.counts)
        return self.peak * float(np.searchsorted(totals, totals[-1] * percentile / 100) + 1) / BINS

    @property
    def outlier_ratio(self) -> float:
        """The peak over the median magnitude.

        The higher it is, the fewer levels usual values get.
        """
        return self.peak / self.magnitude(50)


def observe(tensors: Callable[[], Iterable[tuple[str, torch.Tensor]]]) -> dict[str, Observed]:
    """Observe the named tensors in two passes: one for their extremes, one for their histograms."""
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


def _least_divergent_bins(counts: np.ndarray) -> int:
    """Return how many bins to keep, so that clipping and rounding change the distribution least."""
    counts[0] = counts[1]

    def divergence(bins: int) -> float:
        clipped = counts[:bins].copy()
        clipped[-1] += counts[bins:].sum()
        level, filled = np.arange(bins) * LEVELS // bins, clipped > 0
        mean = np.bincount(level, counts[:bins]) / np.bincount(level, filled).clip(min=1)
        rounded = mean[level] * filled + 1e-9
        return rel_entr(clipped / clipped.sum(), rounded / rounded.sum()).sum()

    return min(range(BINS, LEVELS - 1, -32), key=divergence)
