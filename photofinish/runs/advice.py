"""Diagnoses each measured row, and measures what a baseline's remedies really gain."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from photofinish.measure.diagnosis import diagnose
from photofinish.measure.jobs import Job
from photofinish.measure.options import MeasureOptions
from photofinish.measure.paired_group import PairedGroup
from photofinish.measure.progress import Progress
from photofinish.measure.row_loader import RowLoader
from photofinish.processes.worker import ForkServer
from photofinish.results import ranking, stats
from photofinish.results.schema import Advice, Interval, Limits, Row
from photofinish.results.writer import ResultFile
from photofinish.scenarios.scenario import Prepared
from photofinish.scenarios.table import planner_of
from photofinish.storage import cache


def add_diagnoses(
    jobs: Sequence[Job],
    prepared: Prepared,
    server: ForkServer,
    file: ResultFile,
    measure_options: MeasureOptions,
    progress: Progress,
) -> None:
    """Adds the diagnoses.

    A remedy that the run has not measured is tried now, and does not become a row.
    """

    def tried(baseline: Job, job: Job | Row) -> Row:
        if isinstance(job, Row):
            return job
        if job.row.id in file.rows:
            return file.rows[job.row.id]
        members = [job] if job.row.is_baseline else [baseline, job]
        plain = replace(measure_options, conditions=False)
        with cache.scratch() as folder:
            loader = RowLoader(members, server, plain, folder)
            with contextlib.closing(PairedGroup(loader, server, file, plain, progress)) as group:
                *_, (row,) = group.rows([job])
        return row

    for job in (each for each in jobs if each.diagnosed):
        row = file.rows[job.row.id]
        if not (found := diagnose(row)):
            continue
        trials = dict(planner_of(prepared).remedies(found.bound, job, prepared, file))
        if row.diagnosis and any(isinstance(each, Job) for each in trials.values()):
            continue
        outcomes = {
            action: tried(job, each)
            for action, each in trials.items()
            if measure_options.advice or isinstance(each, Row)
        }
        if any(each.left_out for each in outcomes.values()):
            progress.note(f"The time budget left out some remedies for {row.name}.")
        advice = [
            _advice(action, outcome, row, file.limits)
            for action, outcome in outcomes.items()
            if not outcome.left_out
        ]
        file.add_row(replace(row, diagnosis=replace(found, advice=advice)))


def _advice(action: str, trial: Row, baseline: Row, limits: Limits) -> Advice:
    failure, gain = ranking.why_unsound(trial, limits), trial.speedup
    if trial.batch_size != baseline.batch_size and trial.latency_ms and baseline.latency_ms:
        growth = trial.batch_size / baseline.batch_size
        rounds = [[sample / growth for sample in each] for each in trial.latency_ms.rounds]
        gain = stats.across_processes(stats.unpaired_speedup(baseline.latency_ms.rounds, rounds))
    return Advice(
        action=action,
        backend=trial.backend,
        batch_size=trial.batch_size,
        throughput=trial.throughput,
        gain=Interval(value=gain.value, low=gain.low, high=gain.high) if gain else None,
        failure=failure and f"{trial.status}: {failure}",
    )
