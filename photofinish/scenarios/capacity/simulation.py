"""Simulates a setting's queue on measured service times, to say where measuring should start."""

import bisect
import heapq
from collections.abc import Mapping, Sequence

import numpy as np

from photofinish.scenarios.capacity.load import poisson_arrivals
from photofinish.scenarios.capacity.settings import Setting

QUANTILES = 256
LONG_RUN_REQUESTS = 20_000
# Rates are searched between these shares of the rate at which every instance is always busy. Past
# that rate the queue grows without end, though a short trial may still meet a loose limit.
MIN_LOAD, MAX_LOAD, BISECTIONS = 0.02, 0.97, 9


class Simulation:
    """A queue with random service times. `times_ms` has samples of them for some batch sizes."""

    def __init__(self, setting: Setting, times_ms: Mapping[int, Sequence[float]]) -> None:
        self._setting, sizes = setting, sorted(times_ms)
        shares = (np.arange(QUANTILES) + 0.5) / QUANTILES
        known = np.array([np.quantile(times_ms[size], shares) for size in sizes]) / 1e3
        every_size = np.arange(setting.batch_size + 1)
        by_size = np.array([np.interp(every_size, sizes, quantile) for quantile in known.T]).T
        self._service_s: list[list[float]] = by_size.tolist()
        self._saturation = setting.instances * setting.batch_size / float(by_size[-1].mean())

    def capacity(self, limit_ms: float, count: int = LONG_RUN_REQUESTS, seed: int = 0) -> float:
        """Returns the highest rate at which a trial's p99 is within the limit, or else 0."""
        arrivals = poisson_arrivals(count, seed)

        def holds(rate: float) -> bool:
            return bool(np.percentile(self.latencies_ms(arrivals / rate), 99) <= limit_ms)

        low, high = MIN_LOAD * self._saturation, MAX_LOAD * self._saturation
        if not holds(low):
            return 0.0
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if holds(middle) else (low, middle)
        return low

    def latencies_ms(self, arrivals_s: np.ndarray) -> np.ndarray:
        size, wait_s = self._setting.batch_size, self._setting.max_wait_ms / 1e3
        times_s, count = arrivals_s.tolist() + [np.inf] * size, len(arrivals_s)
        draws = np.random.default_rng(0).integers(QUANTILES, size=count).tolist()
        free_s, first, sizes, ends_s = [0.0] * self._setting.instances, 0, [], []
        while first < count:
            start_s = max(free_s[0], min(times_s[first] + wait_s, times_s[first + size - 1]))
            stop = bisect.bisect(times_s, start_s, first, first + size)
            ends_s.append(start_s + self._service_s[stop - first][draws[first]])
            heapq.heapreplace(free_s, ends_s[-1])
            sizes.append(stop - first)
            first = stop
        return (np.repeat(ends_s, sizes) - arrivals_s) * 1e3
