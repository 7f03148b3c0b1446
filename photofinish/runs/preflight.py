"""Estimates planned rows before they run, to skip those that cannot fit and annotate the rest."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from photofinish.errors import InputError, RowFailure
from photofinish.estimation import calls
from photofinish.estimation.allocator import Peak, peak_of
from photofinish.estimation.estimator import with_memory
from photofinish.estimation.roofline import work_of
from photofinish.estimation.trace import Hardware, Trace
from photofinish.measure.jobs import Job
from photofinish.measure.paired_group import MeasureOptions
from photofinish.measure.progress import Progress
from photofinish.measure.schedule import unfinished
from photofinish.processes.worker import ForkServer
from photofinish.report.text import figure
from photofinish.results.schema import MB, Row
from photofinish.results.stats import digits
from photofinish.results.writer import ResultFile
from photofinish.runs.ceilings import BANDWIDTH, Ceiling, DeviceCeilings
from photofinish.storage.cache import digest

# A row is skipped only if it needs this many times the device's memory. The margin is larger than
# the error of any estimate that is not marked as guessed.
SKIP_MARGIN = 1.1
MAX_TIMEOUT_S = 60.0


def run_preflight(
    jobs: Sequence[Job],
    server: ForkServer,
    file: ResultFile,
    measure_options: MeasureOptions,
    progress: Progress,
) -> list[Job]:
    """Returns the jobs, with estimates in their rows and the status `oom` where they cannot fit.

    A job stays as it is if it has no `eager_spec`, if its scenario cannot be estimated, or if its
    model does not run on fake tensors. It is measured all the same.
    """
    preflight, todo = _Preflight(server, measure_options), unfinished(jobs, file)
    found, min_batch_size = list(jobs), 1
    for index, job in enumerate(jobs):
        row = job.row
        if (
            job.eager_spec
            and row.status == "ok"
            and row.id in todo
            and row.batch_size >= min_batch_size
        ):
            try:
                found[index] = preflight.estimated(job)
            except (InputError, RowFailure) as error:
                if not row.is_baseline:
                    continue
                sizes = "at batch 1" if row.batch_size == 1 else f"from batch {row.batch_size} on"
                progress.note(f"{row.model} cannot be estimated or diagnosed {sizes}: {error}")
                if row.batch_size > 1:
                    break
                # A batch of one can fail by itself, as in a batch norm that is learning.
                min_batch_size = 2
    return found


def _with_work(trace: Trace, row: Row, ceiling: Ceiling) -> Row:
    """Adds the step's work under the ceilings and, once the row has been timed, its MFU."""
    kinds = {each.arithmetic for each in trace.operators if each.flops}
    work = work_of(trace, ceiling(BANDWIDTH), {kind: ceiling(kind) for kind in kinds})
    mfu = None
    if row.latency_ms and work.tflops:
        mfu = digits(work.flops / row.latency_ms.median / 1e9 / work.tflops, 3)
    return replace(row, work=work, mfu=mfu)


class _Preflight:
    """Makes each trace and its peak once, and shares the ceilings among the rows."""

    def __init__(self, server: ForkServer, measure_options: MeasureOptions) -> None:
        self._server, self._measure_options = server, measure_options
        self._timeout_s = min(measure_options.timeout_s, MAX_TIMEOUT_S)
        self._traces: dict[str, tuple[Trace, Peak]] = {}
        self._hardware: Callable[[str], Hardware] = functools.cache(
            lambda device: server.call(calls.hardware_of(device), self._timeout_s)
        )
        self._ceilings = DeviceCeilings(server, self._timeout_s)

    def estimated(self, job: Job) -> Job:
        """Returns the job with its estimate, or marked as skipped if it clearly cannot fit."""
        row, hardware = job.row, self._hardware(job.row.device)
        if (key := digest(job.eager_spec)) not in self._traces:
            call = calls.trace_row(row.scenario, job.eager_spec, hardware)
            if (trace := self._server.call(call, self._timeout_s)) is None:
                return job
            self._traces[key] = trace, peak_of(trace.blocks, hardware)
        trace, peak = self._traces[key]
        if job.min_memory_share == 1:
            row = with_memory(row, trace, peak, hardware)
        needed, capacity = peak.total * job.min_memory_share, hardware.capacity_bytes
        if (
            capacity
            and needed > SKIP_MARGIN * capacity
            and not (self._measure_options.force or trace.guessed)
        ):
            reason = (
                f"skipped, since it needs {'about' if job.min_memory_share == 1 else 'over'} "
                f"{figure(needed / MB)} MB and the device has {figure(capacity / MB)}; "
                "--force tries it"
            )
            return replace(job, row=replace(row, status="oom", reason=reason))
        if job.diagnosed:
            row = _with_work(trace, row, functools.partial(self._ceilings.best, job))
            job = self._ceilings.rechecking(job, functools.partial(_with_work, trace))
        return replace(job, row=row)
