"""Estimates planned rows before they run, to skip those that cannot fit and annotate the rest."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from photofinish.errors import InputError, OutOfTime, RowFailure
from photofinish.estimation import calls
from photofinish.estimation.allocator import Peak, peak_of
from photofinish.estimation.estimator import with_memory
from photofinish.estimation.roofline import work_of
from photofinish.estimation.trace import Hardware, Trace
from photofinish.measure.jobs import Job
from photofinish.measure.options import MeasureOptions
from photofinish.measure.progress import Progress
from photofinish.measure.schedule import unfinished, usable_cores
from photofinish.processes.parallel import call_side_by_side
from photofinish.processes.remote import Call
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
MAX_TRACERS, MAX_TRACES_AHEAD = 4, 8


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
    wanted = {
        index: job
        for index, job in enumerate(jobs)
        if job.eager_spec and job.row.status == "ok" and job.row.id in todo
    }
    found, min_batch_size = list(jobs), 1
    progress.show("estimating")
    with contextlib.suppress(InputError, RowFailure):
        preflight.trace_side_by_side(list(wanted.values()), usable_cores(file))
    for index, job in wanted.items():
        if (row := job.row).batch_size < min_batch_size:
            continue
        try:
            found[index] = preflight.estimated(job)
        except OutOfTime:
            progress.note("Estimates and diagnoses are left out to fit the time budget.")
            break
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


def _trace_key(job: Job) -> str:
    return digest(job.row.scenario, job.eager_spec)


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
        self._traces: dict[str, Trace | InputError | RowFailure | None] = {}
        self._peaks: dict[str, Peak] = {}
        self._hardware: Callable[[str], Hardware] = functools.cache(
            lambda device: server.call(calls.hardware_of(device), self._timeout_s)
        )
        self._ceilings = DeviceCeilings(server, self._timeout_s)

    def trace_side_by_side(self, jobs: Sequence[Job], cores: int) -> None:
        """Traces the first few steps at once. Later ones may never be needed, if these fail."""
        by_key = {_trace_key(job): job for job in jobs}
        first = dict(itertools.islice(by_key.items(), MAX_TRACES_AHEAD))
        traces = [self._trace_call(job) for job in first.values()]
        results = call_side_by_side(self._server, traces, self._timeout_s, min(cores, MAX_TRACERS))
        self._traces = dict(zip(first, results, strict=True))

    def _trace_call(self, job: Job) -> Call[Trace | None]:
        return calls.trace_row(job.row.scenario, job.eager_spec, self._hardware(job.row.device))

    def estimated(self, job: Job) -> Job:
        """Returns the job with its estimate, or marked as skipped if it clearly cannot fit."""
        row, hardware = job.row, self._hardware(job.row.device)
        if (key := _trace_key(job)) not in self._traces:
            self._traces[key] = self._server.call(self._trace_call(job), self._timeout_s)
        if isinstance(trace := self._traces[key], Exception):
            raise trace
        if trace is None:
            return job
        if key not in self._peaks:
            self._peaks[key] = peak_of(trace.blocks, hardware)
        peak = self._peaks[key]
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
