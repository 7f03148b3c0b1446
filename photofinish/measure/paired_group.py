"""One group: a baseline, and the variants that are checked and timed against it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from photofinish.errors import RowFailure
from photofinish.measure import rounds
from photofinish.measure.jobs import Built, Job, Outputs, Scored, Timed
from photofinish.processes.worker import ForkServer
from photofinish.results import stats
from photofinish.results.schema import Quality, Row, Speedup
from photofinish.results.writer import ResultFile


@dataclass(frozen=True, kw_only=True)
class MeasureOptions:
    """`conditions` adds the yardstick to a CPU's rows, and the energy and state to a GPU's.

    `warmup` and `iterations` fix a row's counts of calls. `profile` is a folder for traces.
    With `preflight`, rows are estimated first, and skipped if they cannot fit, but for `force`.
    With `advice`, the remedies of a training baseline are tried.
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
    """Keeps the baseline's worker, suspended, for one variant after another.

    `stand_in`, the baseline of a smaller batch, gives the reference where this one cannot run.
    Outputs are kept in `folder`.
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
        self._partner: rounds.Runner | None = None
        self._yardstick: rounds.Runner | None = None

    def row(self, job: Job) -> Row:
        if job.row.status != "ok":
            return job.row
        try:
            return self._measure_baseline() if job.row.is_baseline else self._measure_variant(job)
        except RowFailure as failure:
            return replace(job.row, status=failure.status, reason=failure.reason)

    def close(self) -> None:
        self._release_partner()
        if self._yardstick:
            self._yardstick.worker.close()

    def _release_partner(self) -> None:
        if self._partner:
            self._partner.worker.close()
        self._partner = None

    def _measure_baseline(self) -> Row:
        job = self._baseline
        self._partner, built, scored = self._enter(job)
        (timed,), planned = self._take_turns(job, [self._partner])
        verdict = job.judge(scored.outputs, scored.outputs, scored.outputs)
        row = _row(job, planned, built, scored, verdict, timed, Speedup(value=1, low=1, high=1))
        row = job.figures(row, timed, None) if job.figures else row
        if row.status == "ok":
            self._reference = scored.outputs
        else:
            self._release_partner()
        return row

    def _measure_variant(self, job: Job) -> Row:
        baseline = self._file.rows[job.row.baseline_id]
        if baseline.status == "ok" and self._partner is None:
            self._enter_again(self._baseline)
        elif self._reference is None and self._stand_in and not job.stands_alone:
            self._enter_again(self._stand_in)
            self._release_partner()
        if self._partner:
            try:
                return self._race(job, baseline)
            except RowFailure as failure:
                if failure.status != "oom" and self._partner.worker.alive:
                    raise
            # The two may not fit in memory together.
            self._release_partner()
        return self._race(job, baseline)

    def _enter_again(self, baseline: Job) -> None:
        try:
            self._partner, _, scored = self._enter(baseline)
        except RowFailure as failure:
            raise RowFailure("failed", f"the baseline did not run again: {failure}") from None
        self._reference = scored.outputs

    def _race(self, job: Job, baseline: Row) -> Row:
        if self._reference is None and not job.stands_alone:
            reason = f"there is nothing to check it against: the baseline is {baseline.status}"
            raise RowFailure("failed", reason)
        if job.checked_against not in (None, job.row.id, *self._expected):
            self._score_again(self._jobs[str(job.checked_against)])
        runner, built, scored = self._enter(job)
        if job.checked_against == job.row.id:
            self._expected[job.row.id] = scored.outputs
        with runner.worker:
            runners = [self._partner, runner] if self._partner else [runner]
            (*partner, timed), planned = self._take_turns(job, runners)
        speedup, own_ms = None, job.row.per_batch(timed.calls_ms)
        if partner:
            speedup = stats.paired_speedup(partner[0].calls_ms, own_ms)
        elif baseline.status == "ok" and baseline.latency_ms:
            speedup = stats.unpaired_speedup(baseline.latency_ms.rounds, own_ms)
        speedup = speedup and stats.across_processes(speedup)
        reference = scored.outputs if self._reference is None else self._reference
        expected = self._expected[job.checked_against] if job.checked_against else reference
        verdict = job.judge(scored.outputs, reference, expected)
        row = _row(job, planned, built, scored, verdict, timed, speedup)
        return job.figures(row, timed, next(iter(partner), None)) if job.figures else row

    def _score_again(self, job: Job) -> None:
        """For the outputs of a row that an earlier run finished."""
        if (status := self._file.rows[job.row.id].status) != "ok":
            reason = f"there is nothing to check it against: {job.row.name} is {status}"
            raise RowFailure("failed", reason)
        runner, _, scored = self._enter(job)
        runner.worker.close()
        self._expected[job.row.id] = scored.outputs

    def _take_turns(self, job: Job, runners: Sequence[rounds.Runner]) -> tuple[list[Timed], Row]:
        """The job's runner is last. Its row gets the CPU's speed meanwhile, or the GPU's state."""
        measure_options, on_cpu = self._measure_options, job.row.device == "cpu"
        if (
            on_cpu
            and measure_options.conditions
            and not (self._yardstick and self._yardstick.worker.alive)
        ):
            self._yardstick = rounds.start_yardstick(self._server, job.threads)
        if self._partner and self._partner.worker.alive:
            # It may still hold those of a variant that failed in mid-race.
            _ask(self._partner, "gaps")
        before_ns = runners[-1].worker.scheduled_ns()
        samples = rounds.take_turns(
            runners,
            measure_options.min_rounds,
            measure_options.row_budget_ms,
            self._yardstick,
            measure_options.iterations,
            same_core=True,
        )
        waited_share = _waited_share(before_ns, runners[-1].worker.scheduled_ns())
        timed = [Timed(own, _ask(r, "gaps")) for r, own in zip(runners, samples, strict=False)]
        timed[-1] = replace(timed[-1], survey=_ask(runners[-1], "survey"))
        row = replace(job.row, warmup_calls=measure_options.warmup, waited_share=waited_share)
        if self._yardstick:
            medians = [stats.digits(each, 4) for each in stats.medians(samples[-1])]
            return timed, replace(row, yardstick_ms=medians)
        if not measure_options.conditions:
            return timed, row
        joules, readings = _ask(runners[-1], "watch", job.watch_s)
        energy_j = joules and stats.digits(joules / row.batch_size, 3)
        return timed, replace(row, energy_j=energy_j, telemetry=readings)

    def _enter(self, job: Job) -> tuple[rounds.Runner, Built, Scored]:
        timeout_s = self._measure_options.timeout_s
        built = self._server.call(job.build, timeout_s)
        worker = rounds.load(self._server, job, built, timeout_s)
        # Only outputs that others are held against outlast their row.
        kept = job.row.is_baseline or job.checked_against == job.row.id
        scored = worker.ask("score", timeout_s, self._folder / (job.row.id if kept else "latest"))
        return rounds.warm(worker, self._measure_options.warmup), built, scored


def _waited_share(before_ns: tuple[int, int], after_ns: tuple[int, int]) -> float | None:
    """Unknown where a thread has ended meanwhile, and taken its counts along."""
    ran, waited = (after - before for before, after in zip(before_ns, after_ns, strict=True))
    return round(waited / (ran + waited), 3) if ran > 0 and waited >= 0 else None


def _ask(runner: rounds.Runner, method: str, *args: Any) -> Any:
    with runner.worker.awake():
        return runner.worker.ask(method, *args)


def _row(
    job: Job,
    planned: Row,
    built: Built,
    scored: Scored,
    verdict: tuple[Quality, str | None],
    timed: Timed,
    speedup: Speedup | None,
) -> Row:
    quality, fault = verdict[0], built.fault or verdict[1]
    latency, work = stats.latency(timed.calls_ms), planned.work
    return replace(
        planned,
        status="wrong" if fault else "ok",
        reason=fault,
        latency_ms=latency,
        throughput=stats.digits(planned.samples * 1e3 / latency.median),
        speedup=speedup,
        memory_mb=scored.memory,
        quality=quality,
        build_s=built.build_s and round(built.build_s, 3),
        build_cached=built.cached,
        load_s=round(scored.load_s, 3),
        first_call_ms=stats.digits(scored.first_call_ms),
        mfu=stats.digits(work.flops / latency.median / 1e9 / work.tflops, 3)
        if work and work.tflops
        else None,
        ran=scored.ran,
        warnings=[*planned.warnings, *built.warnings],
        outputs=job.sketch(scored.outputs) if job.sketch else [],
    )
