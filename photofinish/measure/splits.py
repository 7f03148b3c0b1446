"""Marks inside a timed call, which divide the clock's time and never make the host wait."""

import itertools
import time
from typing import Any, Protocol, runtime_checkable

import torch


class Splits:
    """On a GPU a mark is an event, which the device stamps when it gets there."""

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
        """For each finished call since it was last asked, the milliseconds from mark to mark."""
        calls, self._calls = self._calls, []
        return [
            [a.elapsed_time(b) if self._on_gpu else (b - a) / 1e6 for a, b in pairs]
            for pairs in map(itertools.pairwise, calls)
        ]


@runtime_checkable
class Divided(Protocol):
    """A workload whose step has many parts."""

    splits: Splits

    def shorten(self) -> None:
        """From now on, takes so few of them that a trace stays small."""
