"""The ceilings of a run's devices, measured again whenever a row passes one."""

import functools
from collections.abc import Callable
from dataclasses import replace

from photofinish.errors import RowFailure
from photofinish.measure import calls
from photofinish.measure.jobs import Job, Timed
from photofinish.processes.worker import ForkServer
from photofinish.report.ceilings import past_bandwidth_ceiling, past_compute_ceiling
from photofinish.results.schema import Row

MAX_REMEASUREMENTS = 3
BANDWIDTH = "bandwidth"
# Gives the GB/s of `BANDWIDTH`, or the TFLOP/s of a kind of arithmetic such as `bf16`.
Ceiling = Callable[[str], float]


class DeviceCeilings:
    """Keeps the best rate measured so far for each device, thread count and kind of work."""

    def __init__(self, server: ForkServer, timeout_s: float) -> None:
        self._server, self._timeout_s = server, timeout_s
        self._best: dict[tuple[str, int, str], float] = {}
        self._tries = MAX_REMEASUREMENTS

    def best(self, job: Job, kind: str) -> float:
        return self._best.get((job.row.device, job.threads, kind)) or self._measure(job, kind)

    def rechecking(self, job: Job, recompute: Callable[[Row, Ceiling], Row]) -> Job:
        """Returns a job whose row is held against its ceilings as soon as it has been timed.

        `recompute` gives the row's shares under the ceilings that it asks for.
        """

        def figures(row: Row, timed: Timed, baseline: Timed | None) -> Row:
            row = job.figures(row, timed, baseline) if job.figures else row
            return self._recheck(job, row, recompute)

        return replace(job, figures=figures)

    def _recheck(self, job: Job, row: Row, recompute: Callable[[Row, Ceiling], Row]) -> Row:
        def ceiling(row: Row, kind: str) -> float:
            passed = past_bandwidth_ceiling if kind == BANDWIDTH else past_compute_ceiling
            return self._measure(job, kind) if passed(row) else self.best(job, kind)

        for _ in range(self._tries):
            if not _passes_a_ceiling(row):
                break
            try:
                row = recompute(row, functools.partial(ceiling, row))
            except RowFailure:
                # The buffers may not fit beside the baseline. Reports then distrust the share.
                break
        if _passes_a_ceiling(row):
            # Drift is unlikely to be the cause, so more tries would only slow each later row down.
            self._tries = 1
        return row

    def _measure(self, job: Job, kind: str) -> float:
        key = (job.row.device, job.threads, kind)
        measured = self._server.call(calls.ceiling(*key), self._timeout_s)
        self._best[key] = max(self._best.get(key, 0), measured)
        return self._best[key]


def _passes_a_ceiling(row: Row) -> bool:
    return bool(past_compute_ceiling(row) or past_bandwidth_ceiling(row))
