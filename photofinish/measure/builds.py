"""Builds the jobs' artifacts. Several are built at once, but never while a row is being timed."""

from collections.abc import Sequence

import psutil

from photofinish.errors import InputError, OutOfTime, RowFailure
from photofinish.measure.jobs import Built, Job
from photofinish.processes.parallel import call_side_by_side
from photofinish.processes.worker import ForkServer

# A build's own threads spin while they wait for each other, so each build gets this many cores.
CORES_PER_BUILD = 2
# A build takes this much memory for a compiler and a GPU's context, and some copies of the model.
BUILD_BYTES, MODEL_COPIES = 3 * 2**30, 8


class Builds:
    """Remembers each job's artifact or failure, so that no job is built twice."""

    def __init__(self, server: ForkServer, timeout_s: float) -> None:
        self._server, self._timeout_s = server, timeout_s
        self._found: dict[str, Built | InputError | RowFailure] = {}
        self._too_slow: set[tuple[str, str]] = set()

    def start_with(self, jobs: Sequence[Job], cores: int) -> None:
        """Builds those jobs side by side that allow it, if there are cores and memory to spare."""
        jobs = [job for job in jobs if job.model_bytes is not None and job.row.status == "ok"]
        needed = BUILD_BYTES + MODEL_COPIES * max((job.model_bytes or 0 for job in jobs), default=0)
        workers = min(cores // CORES_PER_BUILD, psutil.virtual_memory().available // needed)
        if workers < 2:
            return
        calls = [job.build for job in jobs]
        results = call_side_by_side(self._server, calls, self._timeout_s, workers)
        for job, result in zip(jobs, results, strict=True):
            # A build that was short of memory or time beside others gets another try, alone.
            if not (isinstance(result, RowFailure) and result.status in ("oom", "timeout")):
                self._found[job.row.id] = result

    def get(self, job: Job) -> Built:
        """Returns the job's artifact, and builds it now if that has not been done.

        A variant whose build has once run out of time is not tried at other batch sizes.
        """
        variant = job.row.device, job.row.name
        if job.row.id not in self._found:
            if variant in self._too_slow:
                raise OutOfTime
            try:
                self._found[job.row.id] = self._server.call(job.build, self._timeout_s)
            except OutOfTime:
                self._too_slow.add(variant)
                raise
        if isinstance(found := self._found[job.row.id], Exception):
            raise found
        return found
