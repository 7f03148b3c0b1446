"""Each measured row's diagnosis and, for a baseline, what its remedies really gain."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from photofinish import cache, ranking
from photofinish.diagnosis import diagnose
from photofinish.measure import stats
from photofinish.measure.heat import Effort, Heat
from photofinish.measure.jobs import Job
from photofinish.processes.worker import ForkServer
from photofinish.progress import Progress
from photofinish.request import MOST_BATCH_SIZE
from photofinish.result_file import ResultFile
from photofinish.results import Advice, Bound, Interval, Limits, Row
from photofinish.runs.planning import Prepared
from photofinish.training import plan as training
from photofinish.training.figures import with_efficiency
from photofinish.training.prepared import Prepared as ForTraining
from photofinish.training.remedies import remedies

LARGER, GROWTH = "use a larger batch", 8
HELPED_BY_A_LARGER_BATCH = ("launch", "optimizer")
FEWER_BITS = "compute in fewer bits", lambda row: row.ran.get("precision") != "fp32"
FUSED = "use a runtime that fuses operators", lambda row: not row.backend.startswith("eager")
FOR_INFERENCE: dict[str, list[tuple[str, Callable[[Row], bool]]]] = {
    "launch": [("replay a CUDA graph", ranking.is_replayed), FUSED],
    "compute": [FEWER_BITS],
    "bandwidth": [FUSED, FEWER_BITS],
    "capacity": [FEWER_BITS],
}


def add_efficiencies(jobs: Sequence[Job], file: ResultFile) -> None:
    rows = {(job.row.baseline_id, job.row.backend): file.rows[job.row.id] for job in jobs}
    for (baseline_id, name), row in rows.items():
        if row.scaling and not row.scaling.efficiency:
            file.add_row(with_efficiency(row, rows[baseline_id, name.rpartition("+")[0]]))


def add_diagnoses(
    jobs: Sequence[Job],
    prepared: Prepared,
    server: ForkServer,
    file: ResultFile,
    effort: Effort,
    progress: Progress,
) -> None:
    """A remedy that the run has not measured is tried now, and does not become a row."""

    def tried(baseline: Job, job: Job) -> Row:
        if job.row.id in file.rows:
            return file.rows[job.row.id]
        progress.note(f"      trying {job.row.name} at batch {job.row.batch_size}")
        members = [job] if job.row.is_baseline else [baseline, job]
        plain = replace(effort, conditions=False)
        with (
            cache.scratch() as folder,
            contextlib.closing(Heat(members, None, server, file, plain, folder)) as heat,
        ):
            return heat.row(job)

    for job in (each for each in jobs if each.diagnosed):
        row = file.rows[job.row.id]
        if (row.trains and row.diagnosis) or not (found := diagnose(row)):
            continue
        trials: dict[str, Row] = {}
        if not isinstance(prepared, ForTraining):
            trials = dict(_among_measured(found.bound, row, file))
        elif found.bound == "communication" and (larger := _larger(row, file)):
            trials = {LARGER: larger}
        elif row.is_baseline and effort.advice:
            planned = _for_training(found.bound, job, prepared, file)
            trials = {action: tried(job, each) for action, each in planned}
        advice = [_advice(action, each, row, file.limits) for action, each in trials.items()]
        file.add_row(replace(row, diagnosis=replace(found, advice=advice)))


def _for_training(
    bound: Bound, baseline: Job, prepared: ForTraining, file: ResultFile
) -> Iterator[tuple[str, Job]]:
    row, threads = baseline.row, baseline.threads
    for action, recipe in remedies(bound, prepared, row.device, threads).items():
        yield action, training.job(prepared, recipe, row.device, row.batch_size, threads, None)
    if bound in HELPED_BY_A_LARGER_BATCH and not prepared.fixed_batch_size:
        known = _larger(row, file)
        size = known.batch_size if known else min(GROWTH * row.batch_size, MOST_BATCH_SIZE)
        recipe = prepared.places[row.device].recipes[0]
        yield LARGER, training.job(prepared, recipe, row.device, size, threads, None)


def _among_measured(bound: Bound, baseline: Row, file: ResultFile) -> Iterator[tuple[str, Row]]:
    """An inference run has tried its remedies already: they are its other rows."""
    others = [
        row
        for row in file.rows.values()
        if row.baseline_id == baseline.id and not (row.is_baseline or row.params.get("pruning"))
    ]
    for action, applies in FOR_INFERENCE.get(bound, ()):
        if best := ranking.leaders(list(filter(applies, others)), file.finals, file.limits):
            others.remove(best[0])
            yield action, best[0]
    if bound in HELPED_BY_A_LARGER_BATCH and (larger := _larger(baseline, file)):
        yield LARGER, larger


def _larger(row: Row, file: ResultFile) -> Row | None:
    """Of the same variant at larger batches, the row with the most throughput."""
    alike = (
        each
        for each in file.rows.values()
        if (each.scenario, each.model, each.device, each.name, each.status)
        == (row.scenario, row.model, row.device, row.name, "ok")
        and each.batch_size > row.batch_size
    )
    return max(alike, key=lambda each: each.throughput or 0, default=None)


def _advice(action: str, trial: Row, baseline: Row, limits: Limits) -> Advice:
    failure, gain = ranking.why_unsound(trial, limits), trial.speedup
    if trial.batch_size != baseline.batch_size and trial.latency_ms and baseline.latency_ms:
        growth = trial.batch_size / baseline.batch_size
        rounds = [[sample / growth for sample in each] for each in trial.latency_ms.rounds]
        gain = stats.unpaired_speedup(baseline.latency_ms.rounds, rounds)
    return Advice(
        action=action,
        backend=trial.backend,
        batch_size=trial.batch_size,
        throughput=trial.throughput,
        gain=Interval(value=gain.value, low=gain.low, high=gain.high) if gain else None,
        failure=failure and f"{trial.status}: {failure}",
    )
