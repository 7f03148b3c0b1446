"""Measures the rows of one group, a baseline and its variants, in rounds that they share.

Usually all rows are loaded at once. If they do not fit in memory together, the baseline stays
loaded and takes turns with a few variants at a time.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import psutil

from photofinish.errors import OutOfTime, RowFailure, WorkerDied
from photofinish.measure import rounds
from photofinish.measure.calls import runner_in
from photofinish.measure.jobs import Job, failed_row
from photofinish.measure.options import MeasureOptions
from photofinish.measure.progress import Progress
from photofinish.measure.row_loader import RowLoader, did_not_run_again
from photofinish.measure.shared_rounds import (
    LoadedRow,
    TimedRow,
    needed_s,
    time_together,
    with_speed,
)
from photofinish.processes.worker import ForkServer
from photofinish.results import ranking, stats
from photofinish.results.schema import MB, Row
from photofinish.results.writer import ResultFile

# A further row is loaded only if this many times the largest row's memory is free. A runtime that
# is short of memory may quietly choose slower kernels.
FREE_MEMORY_FACTOR = 3
# Under a time budget, one variant may take this share of what is left if others still wait.
VARIANT_SHARE = 2 / 3
# A GPU's energy is read only if this many times the reading's length is left.
WATCH_MARGIN = 4
# A row's pass over all requests takes at most this long. Under a time budget, the passes share this
# part of what is left, and a row gets none unless this many of its calls would fit.
MAX_PASS_S, PASS_SHARE, MIN_PASS_CALLS = 60, 1 / 3, 4


class PairedGroup:
    """Loads a group's rows, times them in shared rounds, and turns failures into statuses.

    Unless the group `is_last`, none of its variants may use up a time budget.
    """

    def __init__(
        self,
        loader: RowLoader,
        server: ForkServer,
        file: ResultFile,
        options: MeasureOptions,
        progress: Progress,
        is_last: bool = True,
    ) -> None:
        self._is_last = is_last
        self._loader, self._server, self._file = loader, server, file
        self._options, self._progress = options, progress
        self._baseline_id = loader.baseline.row.id
        self._rows = dict(file.rows)
        self._loaded: dict[str, LoadedRow] = {}
        self._yardstick: rounds.Runner | None = None
        # These rows may have failed only because other workers were loaded beside them.
        self._crowded: set[str] = set()

    def rows(self, jobs: Sequence[Job]) -> Iterator[list[Row]]:
        """Yields the jobs' rows, as many at a time as were timed together.

        A row that ran out of memory beside others comes again after it has been tried beside the
        baseline only, and once more after it has been tried alone.
        """
        waiting = deque(jobs)
        while waiting:
            yield self._measure_some(waiting, with_baseline=True)
        retried = set(self._crowded)
        for job in (job for job in jobs if {job.row.id, job.checked_against} & retried):
            yield [self._retry(job, with_baseline=True)]
            if job.row.id in self._crowded:
                yield [self._retry(job, with_baseline=False)]

    def close(self) -> None:
        self._release(*self._loaded)
        if self._yardstick:
            self._yardstick.worker.close()

    def _retry(self, job: Job, with_baseline: bool) -> Row:
        """Measures a job again. A row that had figures keeps them if this gives none."""
        earlier = self._rows[job.row.id]
        (row,) = self._measure_some(deque([job]), with_baseline)
        self._rows[row.id] = earlier if earlier.latency_ms and not row.latency_ms else row
        return self._rows[row.id]

    def _measure_some(self, waiting: deque[Job], with_baseline: bool) -> list[Row]:
        """Takes as many jobs from `waiting` as fit in memory together, and measures them."""
        taken: list[str] = []
        while waiting and (not taken or self._has_room_for(waiting[0])):
            job = waiting.popleft()
            taken.append(job.row.id)
            self._rows[job.row.id] = job.row
            self._crowded.discard(job.row.id)
            try:
                if job.row.status == "ok":
                    self._load(job, with_baseline, is_last=self._is_last and not waiting)
            except RowFailure as failure:
                self._fail(job, failure, crowded=failure.status == "oom")
        if any(row_id in self._loaded for row_id in taken):
            self._time(taken)
        needs_baseline = bool(waiting) and self._rows[self._baseline_id].status == "ok"
        self._release(*(e for e in self._loaded if e != self._baseline_id or not needs_baseline))
        return [self._rows[row_id] for row_id in taken]

    def _has_room_for(self, job: Job) -> bool:
        """Tells whether a job can join the loaded rows. Only one row at a time has other ranks."""
        variants = [each for each in self._loaded.values() if not each.row.is_baseline]
        if job.row.status != "ok" or not variants:
            return True
        if job.team and any(each.job.team for each in variants):
            return False
        memories = [each.row.memory_mb for each in self._loaded.values() if each.row.memory_mb]
        peaks_mb = [each.process_peak or each.max_allocated or 0 for each in memories]
        free_mb = psutil.virtual_memory().available / MB
        if job.row.device != "cpu":
            capacity_mb = self._file.machines[job.row.machine].gpu_memory_mb or 0
            contexts_mb = sum(each.idle or 0 for each in memories)
            free_mb = min(free_mb, capacity_mb - sum(peaks_mb) - contexts_mb)
        return free_mb > FREE_MEMORY_FACTOR * job.row.processes * max(peaks_mb, default=0)

    def _load(self, job: Job, with_baseline: bool, is_last: bool) -> None:
        """Loads a row, and leaves enough of a time budget to time those that are loaded already."""
        self._progress.show(f"loading {job.row.name}", job.row)
        options = self._options
        spare = replace(options, deadline=options.deadline - self._needed_s())
        with self._server.until(spare.deadline):
            if job.row.is_baseline:
                loaded = self._loader.load_baseline()
            else:
                if with_baseline:
                    self._load_finished_baseline()
                own = spare.with_share_of_time(1 if is_last else VARIANT_SHARE)
                with self._server.until(own.deadline):
                    loaded = self._loader.load_variant(job, self._rows)
        self._loaded[job.row.id], self._rows[job.row.id] = loaded, loaded.row
        if self._needed_s() > options.left_s:
            raise OutOfTime

    def _load_finished_baseline(self) -> None:
        if self._baseline_id in self._loaded or self._rows[self._baseline_id].status != "ok":
            return
        try:
            self._loaded[self._baseline_id] = self._loader.load_baseline()
        except RowFailure as failure:
            raise did_not_run_again(self._loader.baseline, failure) from None

    def _needed_s(self) -> float:
        return needed_s(list(self._loaded.values()), self._options)

    def _time(self, taken: Sequence[str]) -> None:
        """Times the loaded rows, and completes those that are `taken`."""
        together = self._timed_rows(taken)
        baseline = next((each for each in together if each.loaded.row.is_baseline), None)
        # A baseline that failed its check still gets its own time, but gives no speed-up.
        if baseline and baseline.loaded.row.status != "ok":
            paired, baseline = [each for each in together if each is not baseline], None
        else:
            paired = together
        own = [each for each in together if each.loaded.row.id in taken]
        rows = [with_speed(each, paired, self._rows[self._baseline_id]) for each in own]
        leaders = ranking.leaders(rows, [], self._file.limits)
        for each, row in zip(own, rows, strict=True):
            job = each.loaded.job
            try:
                timed = each.timed
                if each.loaded.has_extra_figures:
                    with (worker := each.loaded.runner.worker).awake():
                        timed = replace(timed, extra=runner_in(worker).extra_figures())
                if self._is_watched(job, leads=row in leaders):
                    with contextlib.suppress(OutOfTime):
                        row = _with_energy(row, each.loaded)
                if job.times_every_request:
                    timed = replace(timed, extra=self._every_request(each.loaded, len(own)))
                beside = baseline.timed if baseline and baseline is not each else None
                self._rows[row.id] = job.figures(row, timed, beside) if job.figures else row
            except RowFailure as failure:
                self._fail(job, failure, crowded=failure.status == "oom")

    def _every_request(self, loaded: LoadedRow, rows: int) -> object:
        """Runs the pass over a row's requests. Without time for it, the row keeps its rounds."""
        limit_s = min(MAX_PASS_S, PASS_SHARE * self._options.left_s / rows)
        if limit_s * 1e3 < MIN_PASS_CALLS * loaded.runner.call_ms and limit_s < MAX_PASS_S:
            return None
        with contextlib.suppress(OutOfTime), loaded.runner.worker.awake():
            return runner_in(loaded.runner.worker).every_request(limit_s)
        return None

    def _timed_rows(self, taken: Sequence[str]) -> list[TimedRow]:
        """Runs the rounds. If a row fails in them, they start again without it."""
        while loaded := list(self._loaded.values()):
            self._progress.show("timing", loaded[0].row)
            try:
                yardstick = self._yardstick_for(loaded[0].job)
                return time_together(loaded, yardstick, self._options, self._file.limits)
            except RowFailure as failure:
                # The system may have killed a waiting worker to make room for a later one.
                crowded = failure.status == "oom" or isinstance(failure, WorkerDied)
                ended = [each for each in loaded if not each.runner.worker.alive]
                if not ended and self._options.conditions:
                    # Only the yardstick has failed, and the rows can do without it.
                    self._options, self._yardstick = replace(self._options, conditions=False), None
                    continue
                if crowded and any(each.row.is_baseline for each in ended):
                    self._crowded.update(row_id for row_id in taken if row_id in self._loaded)
                for each in loaded if isinstance(failure, OutOfTime) or not ended else ended:
                    if each.row.id in taken:
                        self._fail(each.job, failure, crowded)
                    self._release(each.row.id)
        return []

    def _yardstick_for(self, job: Job) -> rounds.Runner | None:
        wanted = job.row.device == "cpu" and self._options.conditions
        if wanted and not (self._yardstick and self._yardstick.worker.alive):
            self._yardstick = rounds.start_yardstick(self._server, job.threads)
        return self._yardstick

    def _is_watched(self, job: Job, leads: bool) -> bool:
        """Tells whether the GPU's energy and state are read for this row, which takes a while."""
        options = self._options
        wanted = leads or job.diagnosed or options.thorough or options.details
        has_time = options.left_s > WATCH_MARGIN * job.watch_s
        return job.row.device != "cpu" and options.conditions and wanted and has_time

    def _fail(self, job: Job, failure: RowFailure, crowded: bool) -> None:
        self._release(job.row.id)
        if crowded and self._loaded:
            self._crowded.add(job.row.id)
        self._rows[job.row.id] = failed_row(job.row, failure)

    def _release(self, *row_ids: str) -> None:
        workers = [self._loaded.pop(e).runner.worker for e in row_ids if e in self._loaded]
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.close()


def _with_energy(row: Row, loaded: LoadedRow) -> Row:
    with loaded.runner.worker.awake():
        joules, readings = runner_in(loaded.runner.worker).watch(loaded.job.watch_s)
    energy_j = joules and stats.digits(joules / row.batch_size, 3)
    return replace(row, energy_j=energy_j, telemetry=readings)
