"""The ceilings of a run's devices, measured again whenever a row passes one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from photofinish.errors import RowFailure
from photofinish.measure.jobs import Job, Timed
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer
from photofinish.report.ceilings import past_bandwidth_ceiling, past_compute_ceiling
from photofinish.results.schema import Row
from photofinish.scenarios.generation.figures import with_shares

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
        call = Call("photofinish.measure.ceilings:measured", key)
        self._best[key] = max(self._best.get(key, 0), self._server.call(call, self._timeout_s))
        return self._best[key]


def rechecking_generation(jobs: Sequence[Job], server: ForkServer, timeout_s: float) -> list[Job]:
    """Returns the jobs, with a recheck for those whose rows have decode and prefill ceilings."""
    ceilings = DeviceCeilings(server, timeout_s)
    return [ceilings.rechecking(job, _with_ceilings) if job.row.ceilings else job for job in jobs]


def _passes_a_ceiling(row: Row) -> bool:
    return bool(past_compute_ceiling(row) or past_bandwidth_ceiling(row))


def _with_ceilings(row: Row, ceiling: Ceiling) -> Row:
    if (ceilings := row.ceilings) is None:
        return row
    if past_bandwidth_ceiling(row):
        best = max(ceilings.bandwidth_gb_s, ceiling(BANDWIDTH))
        ceilings = replace(ceilings, bandwidth_gb_s=best)
    if ceilings.tflops and past_compute_ceiling(row):
        ceilings = replace(ceilings, tflops=max(ceilings.tflops, ceiling(row.ran["activations"])))
    return with_shares(replace(row, ceilings=ceilings))
