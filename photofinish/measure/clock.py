"""The one clock: host wall time from a call until its result is ready on the device."""

import statistics
import time
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

Outputs = list[np.ndarray]

# Beside a call this long, cold caches and sleeping threads do not show, so none is spent on them.
LONG_CALL_MS = 250.0
# Runtimes plan their memory and optimize their graph during the first two calls.
MIN_WARM_CALLS = 2
ROTATED_BATCHES = 4
WINDOW_MS = 50.0
WARM_UP_LIMIT_MS = 2000.0
SETTLED = 0.97


class Workload(Protocol):
    """All that a worker knows of a scenario."""

    @property
    def ran(self) -> Mapping[str, Any]: ...

    @property
    def scored_batches(self) -> int: ...

    def stage(self, batches: Iterable[int]) -> None:
        """Puts these batches in place, instead of any others, for steps to take in rotation."""

    def step(self) -> None: ...

    def wait(self) -> None: ...

    def outputs(self) -> Outputs:
        """Those of the last step, on the host and without any padding."""


@runtime_checkable
class Streamed(Protocol):
    """A workload whose steps overlap, so that a call's time is the pace at which they end.

    The first `lead_in` calls after a pause fill the pipeline. A call may take several steps.
    """

    lead_in: int
    steps_per_call: int

    def stream(self) -> None:
        """Ends the scored steps."""

    def drain(self) -> None:
        """Waits for every step."""


@runtime_checkable
class Surveyed(Protocol):
    def survey(self) -> Any:
        """Figures that would disturb the timed rounds, and so are taken after them."""


@runtime_checkable
class Leading(Protocol):
    """A workload whose steps other processes take too."""

    def announce(self, calls: int) -> None:
        """Tells them of so many at once, so that no timed call has to."""


def time_calls(workload: Workload, calls: int) -> list[float]:
    """The latency of each call, in milliseconds."""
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
    """Calls until a window of calls is no faster than the one before; gives the time of a call."""
    earlier_ms = earlier_ms + time_calls(workload, MIN_WARM_CALLS - len(earlier_ms))
    call_ms = earlier_ms[-1]
    previous_ms, spent_ms = float("inf"), 0.0
    while call_ms < LONG_CALL_MS and spent_ms < WARM_UP_LIMIT_MS:
        window = time_calls(workload, max(2, round(WINDOW_MS / call_ms)))
        call_ms = statistics.median(window)
        if call_ms > SETTLED * previous_ms:
            break
        previous_ms, spent_ms = call_ms, spent_ms + sum(window)
    return call_ms
