"""Marks that divide a timed call into parts, without ever making the host wait."""

import itertools
import time
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import torch

# A GPU spins for this many clock cycles for each millisecond that it should wait.
CYCLES_PER_MS = 2_500_000


class Splits:
    """Records marks. On a GPU a mark is an event, which the device stamps when it gets there."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._calls: list[list[Any]] = []

    def begin(self) -> None:
        self._calls.append([])

    def mark(self) -> None:
        if self._on_gpu:
            self._calls[-1].append(event := torch.cuda.Event(enable_timing=True))
            event.record()
        else:
            self._calls[-1].append(time.perf_counter_ns())

    @property
    def last(self) -> Any:
        return self._calls[-1][-1]

    def take(self) -> list[list[float]]:
        """Returns the milliseconds between the marks of each call since the last `take`."""
        calls, self._calls = self._calls, []
        return [
            [a.elapsed_time(b) if self._on_gpu else (b - a) / 1e6 for a, b in pairs]
            for pairs in map(itertools.pairwise, calls)
        ]


@runtime_checkable
class HasSplits(Protocol):
    """A workload that sets marks between the parts of its step."""

    splits: Splits

    def shorten(self) -> None:
        """Makes later steps so short that a profiler's trace stays small."""


def burst(
    run: Callable[[], object], calls: int, lead_ms: float, device: torch.device
) -> tuple[float, float]:
    """Returns the host's and the device's milliseconds for one call, from a burst of calls.

    A GPU is stalled for `lead_ms` while the calls are launched, so that its time is that of the
    kernels alone.
    """
    splits = Splits(device)
    splits.begin()
    if on_gpu := device.type == "cuda":
        torch.cuda._sleep(int(lead_ms * CYCLES_PER_MS))
    splits.mark()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    host_ms = (time.perf_counter() - start) * 1e3
    splits.mark()
    if on_gpu:
        torch.cuda.synchronize()
    ((device_ms,),) = splits.take()
    return host_ms / calls, device_ms / calls
