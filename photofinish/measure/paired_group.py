"""Builds, scores, times and judges the rows of one group: a baseline and its variants."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from photofinish.errors import RowFailure
from photofinish.measure import rounds
from photofinish.measure.calls import runner_in
from photofinish.measure.jobs import Built, Job, Outputs, Scored, Timed
from photofinish.measure.judging import judged
from photofinish.processes.worker import ForkServer
from photofinish.results import stats
from photofinish.results.schema import Row, Speedup
from photofinish.results.writer import ResultFile


@dataclass(frozen=True, kw_only=True)
class MeasureOptions:
    """How long to measure, and what else to record.

    `conditions` adds the yardstick to a CPU's rows, and the energy and state to a GPU's. `warmup`
    and `iterations` fix a row's numbers of calls. `profile` is a folder for traces. With
    `preflight`, rows are estimated first, and those that cannot fit are skipped unless `force` is
    set. With `advice`, the remedies for a baseline's bottleneck are tried. `typed_limits` names the
    limits that the user gave.
    """

    conditions: bool = True
    min_rounds: int = 5
    row_budget_ms: float = 3000.0
    final_pairs: int = 5
    timeout_s: float = 600.0
    warmup: int | None = None
    iterations: int | None = None
    profile: Path | None = None
    preflight: bool = True
    force: bool = False
    advice: bool = True
    typed_limits: tuple[str, ...] = ()


class PairedGroup:
    """Measures a baseline, and keeps its worker suspended to take turns with each variant.

    `stand_in` is the baseline of a smaller batch, which gives the reference outputs if this group's
    baseline cannot run. Outputs are stored in `folder`.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        stand_in: Job | None,
        server: ForkServer,
        file: ResultFile,
        measure_options: MeasureOptions,
        folder: Path,
    ) -> None:
        self._folder = folder
        self._baseline = jobs[0]
        self._jobs = {job.row.id: job for job in jobs}
        self._expected: dict[str, Outputs] = {}
        self._stand_in = stand_in
        self._reference: Outputs | None = None
        self._server = server
        self._file = file
        self._measure_options = measure_options
        self._baseline_runner: rounds.Runner | None = None
        self._yardstick: rounds.Runner | None = None

    def row(self, job: Job) -> Row:
        """Measures and judges one job. A failure becomes the row's status."""
        if job.row.status != "ok":
            return job.row
        try:
            return self._measure_baseline() if job.row.is_baseline else self._measure_variant(job)
        except RowFailure as failure:
            return replace(job.row, status=failure.status, reason=failure.reason)

    def close(self) -> None:
        self._release_baseline()
        if self._yardstick:
            self._yardstick.worker.close()

    def _release_baseline(self) -> None:
        if self._baseline_runner:
            self._baseline_runner.worker.close()
        self._baseline_runner = None

    def _measure_baseline(self) -> Row:
        job = self._baseline
        self._baseline_runner, built, scored = self._start(job)
        (timed,), planned = self._time(job, [self._baseline_runner])
        row = _with_measurements(planned, built, scored, timed, Speedup(value=1, low=1, high=1))
        row = judged(row, job, built, scored.outputs, scored.outputs, scored.outputs)
        row = job.figures(row, timed, None) if job.figures else row
        if row.status == "ok":
            self._reference = scored.outputs
        else:
            self._release_baseline()
        return row

    def _measure_variant(self, job: Job) -> Row:
        baseline = self._file.rows[job.row.baseline_id]
        if baseline.status == "ok" and self._baseline_runner is None:
            self._restart(self._baseline)
        elif self._reference is None and self._stand_in and not job.stands_alone:
            self._restart(self._stand_in)
            self._release_baseline()
        if self._baseline_runner:
            try:
                return self._measure_in_turns(job, baseline)
            except RowFailure as failure:
                if failure.status != "oom" and self._baseline_runner.worker.alive:
                    raise
            # The two may not fit in memory together, so the variant is tried alone.
            self._release_baseline()
        return self._measure_in_turns(job, baseline)

    def _restart(self, baseline: Job) -> None:
        try:
            self._baseline_runner, _, scored = self._start(baseline)
        except RowFailure as failure:
            raise RowFailure("failed", f"the baseline did not run again: {failure}") from None
        self._reference = scored.outputs

    def _measure_in_turns(self, job: Job, baseline: Row) -> Row:
        """Times a variant, in turns with the baseline if that is loaded, and judges it."""
        if self._reference is None and not job.stands_alone:
            reason = f"there is nothing to check it against: the baseline is {baseline.status}"
            raise RowFailure("failed", reason)
        if job.checked_against not in (None, job.row.id, *self._expected):
            self._score_again(self._jobs[str(job.checked_against)])
        runner, built, scored = self._start(job)
        if job.checked_against == job.row.id:
            self._expected[job.row.id] = scored.outputs
        with runner.worker:
            runners = [self._baseline_runner, runner] if self._baseline_runner else [runner]
            (*beside, timed), planned = self._time(job, runners)
        speedup, own_ms = None, job.row.per_batch(timed.calls_ms)
        if beside:
            speedup = stats.paired_speedup(beside[0].calls_ms, own_ms)
        elif baseline.status == "ok" and baseline.latency_ms:
            speedup = stats.unpaired_speedup(baseline.latency_ms.rounds, own_ms)
        speedup = speedup and stats.across_processes(speedup)
        reference = scored.outputs if self._reference is None else self._reference
        expected = self._expected[job.checked_against] if job.checked_against else reference
        row = _with_measurements(planned, built, scored, timed, speedup)
        row = judged(row, job, built, scored.outputs, reference, expected)
        return job.figures(row, timed, next(iter(beside), None)) if job.figures else row

    def _score_again(self, job: Job) -> None:
        """Recomputes the outputs of a row that an earlier run finished."""
        if (status := self._file.rows[job.row.id].status) != "ok":
            reason = f"there is nothing to check it against: {job.row.name} is {status}"
            raise RowFailure("failed", reason)
        runner, _, scored = self._start(job)
        runner.worker.close()
        self._expected[job.row.id] = scored.outputs

    def _time(self, job: Job, runners: Sequence[rounds.Runner]) -> tuple[list[Timed], Row]:
        """Times the runners in turns. The job's own runner is the last.

        Also returns the job's row, with the CPU's speed or the GPU's state during the measurement.
        """
        measure_options, on_cpu = self._measure_options, job.row.device == "cpu"
        if (
            on_cpu
            and measure_options.conditions
            and not (self._yardstick and self._yardstick.worker.alive)
        ):
            self._yardstick = rounds.start_yardstick(self._server, job.threads)
        if self._baseline_runner and self._baseline_runner.worker.alive:
            # The baseline may still hold gaps from its turns with a variant that failed midway.
            _take_gaps(self._baseline_runner)
        worker = runners[-1].worker
        before_ns = worker.scheduled_ns()
        samples = rounds.take_turns(
            runners,
            measure_options.min_rounds,
            measure_options.row_budget_ms,
            self._yardstick,
            measure_options.iterations,
            same_core=True,
        )
        waited_share = _waited_share(before_ns, worker.scheduled_ns())
        timed = [Timed(own, _take_gaps(r)) for r, own in zip(runners, samples, strict=False)]
        with worker.awake():
            timed[-1] = replace(timed[-1], extra=runner_in(worker).extra_figures())
        row = replace(job.row, warmup_calls=measure_options.warmup, waited_share=waited_share)
        if self._yardstick:
            medians = [stats.digits(each, 4) for each in stats.medians(samples[-1])]
            return timed, replace(row, yardstick_ms=medians)
        if not measure_options.conditions:
            return timed, row
        with worker.awake():
            joules, readings = runner_in(worker).watch(job.watch_s)
        energy_j = joules and stats.digits(joules / row.batch_size, 3)
        return timed, replace(row, energy_j=energy_j, telemetry=readings)

    def _start(self, job: Job) -> tuple[rounds.Runner, Built, Scored]:
        """Builds a job, loads it into a new worker, scores its examples and warms it up."""
        timeout_s = self._measure_options.timeout_s
        built = self._server.call(job.build, timeout_s)
        worker = rounds.load(self._server, job, built, timeout_s)
        # Outputs are kept beyond their row only if other rows are checked against them.
        kept = job.row.is_baseline or job.checked_against == job.row.id
        folder = self._folder / (job.row.id if kept else "latest")
        scored = runner_in(worker).score(timeout_s, folder)
        return rounds.warm(worker, self._measure_options.warmup), built, scored


def _waited_share(before_ns: tuple[int, int], after_ns: tuple[int, int]) -> float | None:
    """Returns the share of its time that a worker waited for a core.

    The share is unknown if a thread has ended meanwhile, since its counters vanish with it.
    """
    ran, waited = (after - before for before, after in zip(before_ns, after_ns, strict=True))
    return round(waited / (ran + waited), 3) if ran > 0 and waited >= 0 else None


def _take_gaps(runner: rounds.Runner) -> list[list[list[float]]]:
    with runner.worker.awake():
        return runner_in(runner.worker).gaps()


def _with_measurements(
    planned: Row, built: Built, scored: Scored, timed: Timed, speedup: Speedup | None
) -> Row:
    latency, work = stats.latency(timed.calls_ms), planned.work
    return replace(
        planned,
        latency_ms=latency,
        throughput=stats.digits(planned.samples * 1e3 / latency.median),
        speedup=speedup,
        memory_mb=scored.memory,
        build_s=built.build_s and round(built.build_s, 3),
        build_cached=built.cached,
        load_s=round(scored.load_s, 3),
        first_call_ms=stats.digits(scored.first_call_ms),
        mfu=stats.digits(work.flops / latency.median / 1e9 / work.tflops, 3)
        if work and work.tflops
        else None,
        ran=scored.ran,
    )
