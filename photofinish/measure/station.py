"""One workload inside its worker, as the parent drives it."""

import contextlib
import json
import pkgutil
import time
from pathlib import Path

import numpy as np
import torch

from photofinish.errors import RowFailure
from photofinish.measure import clock
from photofinish.measure.jobs import Scored
from photofinish.measure.memory import start_meter
from photofinish.processes.worker import Call

MEMORY_CALLS = 3
ROTATED_BATCHES = 4


class Station:
    """Loads a workload into a fresh worker, with the memory meter running."""

    def __init__(self, workload: Call, artifact: Path, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._meter = start_meter(torch.device(device))
        self._held = contextlib.ExitStack()
        start = time.perf_counter()
        opened = pkgutil.resolve_name(workload.name)(*workload.args, artifact)
        self._workload: clock.Workload = self._held.enter_context(opened)
        self._workload.wait()
        self._load_s = time.perf_counter() - start
        self._memory = self._meter.read()
        self._calls_ms: list[float] = []

    def score(self, timeout_s: float) -> Scored:
        """Runs every scored example; the first calls also give the memory figures."""
        batches = self._workload.scored_batches
        collected = []
        for index in range(max(batches, clock.LEAST_WARM_CALLS)):
            self._workload.stage([index % batches])
            self._calls_ms += clock.time_calls(self._workload, 1)
            if index < MEMORY_CALLS:
                self._memory = self._meter.read()
            if index < batches:
                collected.append(self._workload.outputs())
            self._give_up_if_hopeless(batches, timeout_s)
        return Scored(
            outputs=[np.concatenate(parts) for parts in zip(*collected, strict=True)],
            memory=self._memory,
            load_s=self._load_s,
            first_call_ms=self._calls_ms[0],
            # Facts that a result file cannot hold fail here, where they cost one row.
            ran=json.loads(json.dumps(dict(self._workload.ran), allow_nan=False)),
        )

    def warm_up(self) -> float:
        self._workload.stage(range(ROTATED_BATCHES))
        return clock.warm_up(self._workload, self._calls_ms)

    def timing(self, dropped: int, calls: int) -> list[float]:
        return clock.time_calls(self._workload, dropped + calls)[dropped:]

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
