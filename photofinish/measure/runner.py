"""Runs one workload inside its worker. The parent calls these methods through a proxy."""

import contextlib
import json
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from photofinish.errors import RowFailure
from photofinish.measure import clock, profiling
from photofinish.measure.jobs import Scored
from photofinish.measure.memory import gpu_uuid, start_meter
from photofinish.measure.outputs import write_outputs
from photofinish.measure.run_queue import RunQueueMeter
from photofinish.measure.score_once import EarlierOutputs
from photofinish.measure.splits import HasSplits
from photofinish.measure.telemetry import watch
from photofinish.results.schema import Memory, Reading

MEMORY_CALLS = 3


class WorkloadRunner:
    """Loads a workload into a fresh worker, with the memory meter running."""

    def __init__(
        self,
        open_workload: Callable[[Path], contextlib.AbstractContextManager[Any]],
        artifact: Path,
        device: str,
        threads: int,
    ) -> None:
        torch.set_num_threads(threads)
        self._device = torch.device(device)
        self._meter = start_meter(self._device)
        self._held = contextlib.ExitStack()
        start = time.perf_counter()
        self._workload: clock.Workload = self._held.enter_context(open_workload(artifact))
        self._workload.wait()
        self._load_s = time.perf_counter() - start
        self._memory = Memory()
        self._memory_calls = MEMORY_CALLS
        self._calls_ms: list[float] = []
        self._run_queue = RunQueueMeter()
        self._gaps_ms: list[list[list[float]]] = []
        self._with_splits = self._workload if isinstance(self._workload, HasSplits) else None
        self._stream = self._workload if isinstance(self._workload, clock.Streamed) else None
        self._varied = self._workload if isinstance(self._workload, clock.HasRequests) else None

    def score(
        self,
        timeout_s: float,
        folder: Path,
        earlier: EarlierOutputs | None = None,
        batch_size: int = 1,
    ) -> Scored:
        """Runs every scored example, unless some batches show that it repeats `earlier` outputs.

        The first calls also give the memory figures.
        """
        self._memory = self._meter.read()
        if earlier and self._repeats(earlier, batch_size, timeout_s):
            outputs, at_batch_size = earlier.outputs, earlier.batch_size
        else:
            batches = self._outputs_of(range(self._workload.scored_batches), timeout_s)
            outputs, at_batch_size = write_outputs(batches, folder), None
        return Scored(
            outputs=outputs,
            at_batch_size=at_batch_size,
            memory=self._memory,
            load_s=self._load_s,
            first_call_ms=self._calls_ms[0],
            has_extra_figures=isinstance(self._workload, clock.HasExtraFigures),
            # A fact that JSON cannot hold fails here, where it costs only this row.
            ran=json.loads(json.dumps(dict(self._workload.ran), allow_nan=False)),
        )

    def warm_up(self, calls: int | None = None) -> float:
        """Warms up until the times settle, or for exactly `calls`. Returns a call's time."""
        if self._varied:
            return self._warm_up_requests(self._varied, calls)
        self._workload.stage(range(clock.ROTATED_BATCHES))
        if self._stream:
            self._stream.stream()
            self._calls_ms.clear()
        with profiling.marked("warm-up"), self._streaming():
            if calls is None:
                return clock.warm_up(self._workload, self._calls_ms)
            min_calls = 0 if self._calls_ms else 1
            return min(self._calls_ms + clock.time_calls(self._workload, max(calls, min_calls)))

    def _warm_up_requests(self, workload: clock.HasRequests, calls: int | None) -> float:
        """Warms up on the typical request, since times on different ones would never settle."""
        workload.stage_requests(1)
        scored_ms = statistics.median(self._calls_ms or [0])
        with profiling.marked("warm-up"):
            if calls is not None:
                own_ms = clock.time_calls(self._workload, max(calls, 0 if scored_ms else 1))
                call_ms = min(own_ms, default=scored_ms)
            elif scored_ms >= clock.LONG_CALL_MS:
                call_ms = scored_ms
            else:
                call_ms = clock.warm_up(self._workload, [])
        workload.stage_requests()
        return call_ms

    def timing(
        self, dropped: int, calls: int, core: int | None = None, request: int = 0
    ) -> list[float]:
        """Makes `dropped` untimed calls, and returns the time of a step in each further call.

        This thread starts on `core`, but is not pinned to it. If batches differ in size, the first
        timed call takes this `request`.
        """
        if self._varied:
            self._varied.seek(request - dropped)
        if core is not None and core in (allowed := os.sched_getaffinity(0)):
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, allowed)
        samples_ms = []
        with self._streaming(dropped + calls) as steps:
            # Reading the counters chills the caches, so the last dropped call comes after it.
            clock.time_calls(self._workload, dropped - 1)
            with self._run_queue.counting():
                clock.time_calls(self._workload, min(dropped, 1))
                for _ in range(calls):
                    with profiling.marked("step"):
                        samples_ms += clock.time_calls(self._workload, 1)
        if self._with_splits:
            self._gaps_ms.append(self._with_splits.splits.take()[-calls * steps :])
        return [each / steps for each in samples_ms]

    def gaps(self) -> list[list[list[float]]]:
        """Returns the gaps between marks for the rounds since it was last called."""
        found, self._gaps_ms = self._gaps_ms, []
        return found

    def waited_share(self) -> float | None:
        """Returns the share of time spent waiting for a core, since this was last called."""
        return self._run_queue.take()

    def extra_figures(self) -> Any:
        """Takes any figures that the workload measures after the timed rounds."""
        if isinstance(self._workload, clock.HasExtraFigures):
            return self._workload.extra_figures()
        return None

    def every_request(self, limit_s: float) -> Any:
        assert isinstance(self._workload, clock.TimesEveryRequest)
        return self._workload.every_request(limit_s)

    def profile(self, stem: Path) -> None:
        if self._with_splits:
            self._with_splits.shorten()
        calls = math.ceil(profiling.WINDOW_MS / self.warm_up())
        with profiling.recorded(stem, self._device):
            self.timing(0, min(calls, profiling.MAX_CALLS))

    def memory(self) -> Memory:
        return self._meter.read()

    def watch(self, seconds: float) -> tuple[float | None, list[Reading]]:
        """Returns the GPU's joules for one step, and readings of its state under load."""
        with self._streaming() as steps:
            joules, readings = watch(self._workload, gpu_uuid(self._device), seconds)
        return joules and joules / steps, readings

    @contextlib.contextmanager
    def _streaming(self, known_calls: int = 0) -> Iterator[int]:
        """Fills a streamed workload's pipeline, and yields the number of steps in a call.

        It drains the pipeline afterwards, so that nothing runs during another worker's turn.
        """
        if self._stream is None:
            yield 1
            return
        if known_calls and isinstance(self._stream, clock.LeadsRanks):
            self._stream.announce(self._stream.lead_in + known_calls)
        clock.time_calls(self._workload, self._stream.lead_in)
        yield self._stream.steps_per_call
        self._stream.drain()

    def _repeats(self, earlier: EarlierOutputs, batch_size: int, timeout_s: float) -> bool:
        indices = earlier.batches_to_compare(batch_size)
        if len(indices) >= self._workload.scored_batches:
            return False
        found = list(self._outputs_of(indices, timeout_s))
        # Comparing takes memory of its own, which must not count as the model's.
        self._memory_calls = 0
        return earlier.match(found, [index * batch_size for index in indices])

    def _outputs_of(self, batches: Sequence[int], timeout_s: float) -> Iterator[clock.Outputs]:
        first = [self._varied.largest_batch] if self._varied and not self._calls_ms else []
        missing = clock.MIN_WARM_CALLS - len(self._calls_ms) - len(batches) - len(first)
        unscored = len(first := first + [0] * missing)
        for call, index in enumerate([*first, *batches]):
            self._workload.stage([index])
            self._calls_ms += clock.time_calls(self._workload, 1)
            if call < self._memory_calls:
                self._memory = self._meter.read()
            if call >= unscored:
                yield self._workload.outputs()
            self._give_up_if_hopeless(len(batches), timeout_s)

    def _give_up_if_hopeless(self, batches: int, timeout_s: float) -> None:
        done = len(self._calls_ms)
        settled = done >= 3 or (done == 2 and min(self._calls_ms) > clock.LONG_CALL_MS)
        if not settled or done > 10:
            return
        call_s = min(self._calls_ms) / 1e3
        if call_s * batches > timeout_s:
            raise RowFailure(
                "timeout",
                f"at {call_s:.3g} s a call, scoring would take {call_s * batches:.0f} s, past the "
                f"limit of {timeout_s:g} s; raise --timeout or lower --examples",
            )
