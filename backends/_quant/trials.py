"""Runs a quantized model on the calibration examples, and measures its error."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from photofinish.interfaces import Inputs
from photofinish.quality.distances import output_error

# A floating-point layer costs speed, and clipping may only suit these few examples. Either is
# therefore kept only if it multiplies the error by this ratio or less.
MAX_ERROR_RATIO = 0.8
BROKEN = 1e9


@dataclass(frozen=True)
class Trial:
    """An output error, and the CPU time of an example if the variant's own kernels ran.

    `float_layers` names the layers that stayed in floating point.
    """

    error: float
    cpu_ms: float | None = None
    float_layers: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Reference:
    """The calibration batches, with the first output that the FP32 model gives for each."""

    batches: Sequence[Inputs]
    outputs: Sequence[np.ndarray]
    skips_padding: bool
    is_timed: bool = False

    def trial(
        self,
        first_output: Callable[[Inputs], np.ndarray],
        float_layers: Sequence[str] = (),
        count: int | None = None,
    ) -> Trial:
        """Run the first `count` batches, or all of them."""
        found, times_ms = [], []
        for batch in self.batches[:count]:
            # CPU time is not stretched by other builds that share the cores.
            start = time.process_time()
            found.append(np.array(first_output(batch)))
            times_ms.append((time.process_time() - start) * 1e3 / len(next(iter(batch.values()))))
        error = output_error(self._joined(found), self._joined(self.outputs[:count]))
        return Trial(
            error if math.isfinite(error) else BROKEN,
            min(times_ms) if self.is_timed else None,
            tuple(float_layers),
        )

    def _joined(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        def real_part(output: np.ndarray, batch: Inputs) -> np.ndarray:
            mask = batch.get("attention_mask") if self.skips_padding else None
            if mask is None or output.ndim < 3 or output.shape[:2] != mask.shape:
                return np.atleast_1d(output)
            return output[mask.numpy(force=True) != 0]

        return np.concatenate(list(map(real_part, outputs, self.batches)))
