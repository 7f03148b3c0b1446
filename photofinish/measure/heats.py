"""Measures planned rows. A heat is a baseline and the variants that are compared with it."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from photofinish import cache, ranking
from photofinish.errors import RowFailure
from photofinish.measure import rounds, stats
from photofinish.measure.jobs import Built, Job, Outputs, Scored
from photofinish.processes.worker import ForkServer
from photofinish.progress import Progress
from photofinish.result_file import ResultFile
from photofinish.results import Quality, Row, Speedup

MOST_FINALS_PER_HEAT = 3
FINISHED = ("ok", "wrong")


@dataclass(frozen=True, kw_only=True)
class Effort:
    """`conditions` adds the yardstick to a CPU's rows, and the energy to a GPU's."""

    conditions: bool = True
    least_rounds: int = 5
    row_budget_ms: float = 3000.0
    final_pairs: int = 5
    timeout_s: float = 600.0


def measure(
    jobs: Sequence[Job], server: ForkServer, file: ResultFile, effort: Effort, progress: Progress
) -> None:
    """Adds each job's row to the file, unless it is finished. Each heat's baseline comes first."""
    todo = {job.row.id for job in jobs} - {r.id for r in file.rows.values() if r.status in FINISHED}
    progress.plan([job.row for job in jobs if job.row.id in todo])
    last_good: dict[str, Job] = {}
    for _, grouped in itertools.groupby(jobs, key=lambda job: job.row.baseline_id):
        baseline, *_ = members = list(grouped)
        stand_in = last_good.get(baseline.row.device)
        with (
            cache.scratch() as folder,
            contextlib.closing(Heat(members, stand_in, server, file, effort, folder)) as heat,
        ):
            for job in (job for job in members if job.row.id in todo):
                progress.start(job.row)
                row = heat.row(job)
                file.add_row(row)
                progress.finish(row)
        if file.rows[baseline.row.id].status == "ok":
            last_good[baseline.row.device] = baseline
        _hold_finals({job.row.id: job for job in members}, server, file, effort, progress)


class Heat:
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
        effort: Effort,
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
        self._effort = effort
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
        (samples,), planned = self._take_turns(job, [self._partner])
        verdict = job.judge(scored.outputs, scored.outputs, scored.outputs)
        row = _row(planned, built, scored, verdict, samples, Speedup(value=1, low=1, high=1))
        if row.status == "ok":
            self._reference = scored.outputs
        else:
            self._release_partner()
        return row

    def _measure_variant(self, job: Job) -> Row:
        baseline = self._file.rows[job.row.baseline_id]
        if baseline.status == "ok" and self._partner is None:
            self._enter_again(self._baseline)
        elif self._reference is None and self._stand_in:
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
        if self._reference is None:
            reason = f"there is nothing to check it against: the baseline is {baseline.status}"
            raise RowFailure("failed", reason)
        if job.checked_against not in (None, job.row.id, *self._expected):
            self._score_again(self._jobs[str(job.checked_against)])
        runner, built, scored = self._enter(job)
        if job.checked_against == job.row.id:
            self._expected[job.row.id] = scored.outputs
        with runner.worker:
            runners = [self._partner, runner] if self._partner else [runner]
            (*partner, samples), planned = self._take_turns(job, runners)
        speedup = None
        if partner:
            speedup = stats.paired_speedup(partner[0], samples)
        elif baseline.status == "ok" and baseline.latency_ms:
            speedup = stats.unpaired_speedup(baseline.latency_ms.rounds, samples)
        expected = self._expected[job.checked_against] if job.checked_against else self._reference
        verdict = job.judge(scored.outputs, self._reference, expected)
        return _row(planned, built, scored, verdict, samples, speedup)

    def _score_again(self, job: Job) -> None:
        """For the outputs of a row that an earlier run finished."""
        if (status := self._file.rows[job.row.id].status) != "ok":
            reason = f"there is nothing to check it against: {job.row.name} is {status}"
            raise RowFailure("failed", reason)
        runner, _, scored = self._enter(job)
        runner.worker.close()
        self._expected[job.row.id] = scored.outputs

    def _take_turns(
        self, job: Job, runners: Sequence[rounds.Runner]
    ) -> tuple[list[list[list[float]]], Row]:
        """The job's runner is last. Its row gets the CPU's speed meanwhile, or the GPU's energy."""
        effort = self._effort.least_rounds, self._effort.row_budget_ms
        if job.row.device != "cpu":
            samples = rounds.take_turns(runners, *effort)
            with runners[-1].worker.awake():
                joules = runners[-1].worker.ask("energy") if self._effort.conditions else None
            per_sample = joules and stats.digits(joules / job.row.batch_size, 3)
            return samples, replace(job.row, energy_j=per_sample)
        if not self._effort.conditions:
            return rounds.take_turns(runners, *effort), job.row
        if self._yardstick is None or not self._yardstick.worker.alive:
            self._yardstick = rounds.start_yardstick(self._server, job.threads)
        *samples, yardstick = rounds.take_turns(runners, *effort, self._yardstick)
        medians = [stats.digits(each, 4) for each in stats.medians(yardstick)]
        return samples, replace(job.row, yardstick_ms=medians)

    def _enter(self, job: Job) -> tuple[rounds.Runner, Built, Scored]:
        timeout_s = self._effort.timeout_s
        built = self._server.call(job.build, timeout_s)
        worker = rounds.load(self._server, job, built, timeout_s)
        # Only outputs that others are held against outlast their row.
        kept = job.row.is_baseline or job.checked_against == job.row.id
        scored = worker.ask("score", timeout_s, self._folder / (job.row.id if kept else "latest"))
        return rounds.warm(worker), built, scored


def _row(
    planned: Row,
    built: Built,
    scored: Scored,
    verdict: tuple[Quality, str | None],
    samples: stats.Rounds,
    speedup: Speedup | None,
) -> Row:
    quality, fault = verdict
    latency = stats.latency(samples)
    return replace(
        planned,
        status="wrong" if fault else "ok",
        reason=fault,
        latency_ms=latency,
        throughput=stats.digits(planned.batch_size * 1e3 / latency.median),
        speedup=speedup,
        memory_mb=scored.memory,
        quality=quality,
        build_s=round(built.build_s, 3),
        build_cached=built.cached,
        load_s=round(scored.load_s, 3),
        first_call_ms=stats.digits(scored.first_call_ms),
        ran=scored.ran,
    )


def _hold_finals(
    jobs: dict[str, Job], server: ForkServer, file: ResultFile, effort: Effort, progress: Progress
) -> None:
    """The leader meets each close rival in turn; whoever wins is the leader from then on."""
    rows = [file.rows[row_id] for row_id in jobs]
    met = [{final.first, final.second} for final in file.finals if final.first in jobs]
    while effort.final_pairs and len(met) < MOST_FINALS_PER_HEAT:
        leaders = ranking.leaders(rows, file.finals, file.limits)
        rivals = [row for row in leaders[1:] if {leaders[0].id, row.id} not in met]
        if not rivals:
            return
        leader, rival = leaders[0], rivals[0]
        met.append({leader.id, rival.id})
        progress.start_final(leader, rival)
        try:
            pair = jobs[leader.id], jobs[rival.id]
            file.add_final(rounds.run_final(server, *pair, effort.final_pairs, effort.timeout_s))
        except RowFailure as failure:
            progress.note(f"The final could not be held, so both stay in the lead: {failure}")
