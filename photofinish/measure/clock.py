"""The clock for every row: the host's wall time from a call until its result is ready."""

import statistics
import time
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

Outputs = list[np.ndarray]

# Cold caches and sleeping threads do not show in a call this long, so it is not warmed up.
LONG_CALL_MS = 250.0
# Runtimes plan their memory and optimize their graph during the first two calls.
MIN_WARM_CALLS = 2
ROTATED_BATCHES = 4
WINDOW_MS, MAX_WINDOW_CALLS = 50.0, 30
WARM_UP_LIMIT_MS = 2000.0
SETTLED = 0.97


class Workload(Protocol):
    """The interface through which a worker runs any scenario."""

    @property
    def ran(self) -> Mapping[str, Any]: ...

    @property
    def scored_batches(self) -> int: ...

    def stage(self, batches: Iterable[int]) -> None:
        """Replaces the staged batches with these, which the steps then take in rotation."""

    def step(self) -> None: ...

    def wait(self) -> None: ...

    def outputs(self) -> Outputs:
        """Returns the last step's outputs, on the host and without any padding."""


@runtime_checkable
class Streamed(Protocol):
    """A workload whose steps overlap, so that a call's time is the interval between their ends.

    The first `lead_in` calls after a pause fill the pipeline. A call may take several steps.
    """

    lead_in: int
    steps_per_call: int

    def stream(self) -> None:
        """Switches from the scored steps to the stream that is timed."""

    def drain(self) -> None:
        """Waits for every step to finish."""


@runtime_checkable
class HasRequests(Protocol):
    """A workload whose batches differ in size, so that every row must time the same ones.

    `largest_batch` is the scored batch that needs the most memory.
    """

    largest_batch: int

    def stage_requests(self, count: int | None = None) -> None:
        """Stages the timed requests, or the first `count`. The very first is of typical size."""

    def seek(self, request: int) -> None:
        """Makes the next step take this request. The first one follows the last."""


@runtime_checkable
class HasExtraFigures(Protocol):
    def extra_figures(self) -> Any:
        """Takes figures that would disturb the timed rounds, after those have ended."""


@runtime_checkable
class TimesEveryRequest(Protocol):
    def every_request(self, limit_s: float) -> Any:
        """Times its requests one after another, for as long as the limit allows."""


@runtime_checkable
class LeadsRanks(Protocol):
    """A workload whose steps other processes take too."""

    def announce(self, calls: int) -> None:
        """Tells the other ranks about several calls at once, so that no timed call has to."""


def time_calls(workload: Workload, calls: int) -> list[float]:
    """Returns the latency of each call, in milliseconds."""
    step, wait, now = workload.step, workload.wait, time.perf_counter_ns
    samples_ms = []
    wait()
    for _ in range(calls):
        start = now()
        step()
        wait()
        samples_ms.append((now() - start) / 1e6)
    return samples_ms


def warm_up(workload: Workload, earlier_ms: list[float]) -> float:
    """Makes calls until a window of them is no faster than the last. Returns a call's time.

    The calls in `earlier_ms` count too, so a row that has been scored may need no further ones.
    """
    samples_ms = earlier_ms + time_calls(workload, MIN_WARM_CALLS - len(earlier_ms))
    call_ms, spent_ms = samples_ms[-1], 0.0
    while call_ms < LONG_CALL_MS and spent_ms < WARM_UP_LIMIT_MS:
        size = min(max(1, round(WINDOW_MS / call_ms)), MAX_WINDOW_CALLS)
        # The very first call is no part of any window.
        if len(samples_ms) > 2 * size:
            call_ms = statistics.median(samples_ms[-size:])
            if call_ms > SETTLED * statistics.median(samples_ms[-2 * size : -size]):
                break
        samples_ms += (window := time_calls(workload, size))
        call_ms, spent_ms = statistics.median(window), spent_ms + sum(window)
    return call_ms
