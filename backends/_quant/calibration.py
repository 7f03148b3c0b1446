"""Post-training calibration for every runtime: the ranges of tensors, and the choice of settings.

ONNX Runtime and ModelOpt have calibrators too, and TensorRT 11 has none. We have our own so that
one calibration step serves every INT8 runtime, whether it starts from ONNX or from a PyTorch
module. It also tries the clipping methods on the model's outputs, and leaves the layers that suffer
most from outliers in floating point.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import rel_entr

from photofinish import Unavailable
from photofinish.quality.distances import output_error
from photofinish.results.stats import digits

BATCH_SIZE = 8
BINS = 2048
LEVELS = 128
PERCENTILE = 99.999
# Classifiers start to lose F1 at this output error. Above it, some layers are left in floating
# point.
MAX_OUTPUT_ERROR = 0.2
FLOAT_LAYER_SHARES = (0.125, 0.25, 0.5)
# A floating-point layer costs speed, and clipping may only suit these few examples. Either is
# therefore kept only if it multiplies the error by this ratio or less.
MAX_ERROR_RATIO = 0.8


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


@dataclass(frozen=True)
class Setting:
    """A method of clipping ranges, and the tensors whose layers stay in floating point."""

    method: str
    float_tensors: frozenset[str] = frozenset()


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


def choose(
    methods: Sequence[str],
    inputs: Mapping[str, Observed],
    simulate: Callable[[Setting], np.ndarray],
    reference: np.ndarray,
    layers: Collection[frozenset[str]],
) -> tuple[Setting, dict[str, Any]]:
    """Return the setting whose outputs on the calibration examples are nearest, and its facts.

    `inputs` has the inputs of the layers to quantize, and `layers` has the names that each layer
    needs in 8 bits. Nothing here sees a scored example.
    """
    errors: dict[Setting, float] = {}

    def error(setting: Setting) -> float:
        if setting not in errors:
            found = output_error(simulate(setting), reference)
            errors[setting] = found if math.isfinite(found) else 1e9
        return errors[setting]

    plain = Setting(methods[0])
    best = min(map(Setting, methods), key=error)
    if error(best) > MAX_ERROR_RATIO * error(plain):
        best = plain
    for share in FLOAT_LAYER_SHARES:
        if error(best) <= MAX_OUTPUT_ERROR:
            break
        trial = Setting(best.method, _worst_outliers(inputs, layers, share))
        if error(trial) <= MAX_ERROR_RATIO * error(best):
            best = trial
    return best, {
        "quantization": "static",
        "calibration": best.method,
        "calibration_error": digits(error(best), 3),
        "settings_tried": len(errors),
        "spared_inputs": len(best.float_tensors),
    }


def _worst_outliers(
    inputs: Mapping[str, Observed], layers: Collection[frozenset[str]], share: float
) -> frozenset[str]:
    """Return the tensors with the worst outliers, until `share` of the layers need one of them.

    One tensor can keep several layers in floating point.
    """
    float_tensors: frozenset[str] = frozenset()
    for name in sorted(inputs, key=lambda name: -inputs[name].outlier_ratio):
        more = float_tensors | {name}
        if sum(not more.isdisjoint(each) for each in layers) > share * len(layers) + 0.25:
            break
        float_tensors = more
    return float_tensors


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
