"""Runs a quantized model on the calibration examples, and measures its error."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from photofinish.interfaces import Inputs
from photofinish.quality.distances import output_error

# A floating-point layer costs speed, and clipping may only suit these few examples. Either is
# therefore kept only if it multiplies the error by this ratio or less.
MAX_ERROR_RATIO = 0.8
BROKEN = 1e9
TIMED_PAIRS = 3

FirstOutput = Callable[[Inputs], np.ndarray]


@dataclass(frozen=True)
class Trial:
    """An output error and, if the variant's own kernels ran, its speed over the first trial's.

    `float_layers` names the layers that stayed in floating point.
    """

    error: float
    speed: float | None = None
    float_layers: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Reference:
    """The calibration batches, with the first output that the FP32 model gives for each."""

    batches: Sequence[Inputs]
    outputs: Sequence[np.ndarray]
    skips_padding: bool
    is_timed: bool = False
    _first: list[FirstOutput] = field(default_factory=list)

    def trial(
        self, first_output: FirstOutput, float_layers: Sequence[str] = (), count: int | None = None
    ) -> Trial:
        """Run the first `count` batches, or all of them."""
        found = [np.array(first_output(batch)) for batch in self.batches[:count]]
        error = output_error(self._joined(found), self._joined(self.outputs[:count]))
        speed = None
        if self.is_timed and count is None:
            speed = self._speed(first_output)
        return Trial(error if math.isfinite(error) else BROKEN, speed, tuple(float_layers))

    def _speed(self, first_output: FirstOutput) -> float:
        """Take turns with the first trial, since other builds may be sharing the machine."""

        def seconds(run: FirstOutput) -> float:
            start = time.perf_counter()
            run(self.batches[0])
            return time.perf_counter() - start

        if not self._first:
            self._first.append(first_output)
            return 1
        ratios = (seconds(self._first[0]) / seconds(first_output) for _ in range(TIMED_PAIRS))
        return statistics.median(ratios)

    def _joined(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        def real_part(output: np.ndarray, batch: Inputs) -> np.ndarray:
            mask = batch.get("attention_mask") if self.skips_padding else None
            if mask is None or output.ndim < 3 or output.shape[:2] != mask.shape:
                return np.atleast_1d(output)
            return output[mask.numpy(force=True) != 0]

        return np.concatenate(list(map(real_part, outputs, self.batches)))
