"""Measures planned rows group by group, and then runs each group's finals and profiles."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from photofinish.errors import RowFailure
from photofinish.measure import rounds
from photofinish.measure.calls import runner_in
from photofinish.measure.jobs import Job
from photofinish.measure.paired_group import MeasureOptions, PairedGroup
from photofinish.measure.progress import Progress
from photofinish.processes.worker import ForkServer
from photofinish.results import ranking
from photofinish.results.writer import ResultFile
from photofinish.storage import cache
from photofinish.storage.paths import shortest

MAX_FINALS_PER_GROUP = 3
FINISHED = ("ok", "wrong")


def measure(
    jobs: Sequence[Job],
    server: ForkServer,
    file: ResultFile,
    measure_options: MeasureOptions,
    progress: Progress,
    stand_ins: Sequence[Job] = (),
) -> None:
    """Adds each job's row to the file, unless it is finished. Each group's baseline comes first.

    `stand_ins` are baselines of smaller batches that are measured elsewhere.
    """
    todo = unfinished(jobs, file)
    progress.plan([job.row for job in jobs if job.row.id in todo])
    last_good = {_stand_in_key(each): each for each in stand_ins}
    for _, grouped in itertools.groupby(jobs, key=lambda job: job.row.baseline_id):
        baseline, *_ = members = list(grouped)
        stand_in = last_good.get(key := _stand_in_key(baseline))
        with (
            cache.scratch() as folder,
            contextlib.closing(
                PairedGroup(members, stand_in, server, file, measure_options, folder)
            ) as group,
        ):
            for job in (job for job in members if job.row.id in todo):
                progress.start(job.row)
                row = group.row(job)
                file.add_row(row)
                progress.finish(row)
        if file.rows[baseline.row.id].status == "ok":
            last_good[key] = baseline
        _run_finals({job.row.id: job for job in members}, server, file, measure_options, progress)
        for job in members if measure_options.profile else ():
            if file.rows[job.row.id].status in FINISHED:
                _profile(job, server, measure_options, progress)


def unfinished(jobs: Sequence[Job], file: ResultFile) -> set[str]:
    """Returns the ids of the jobs that the file has no finished row for."""
    return {job.row.id for job in jobs} - {r.id for r in file.rows.values() if r.status in FINISHED}


def _stand_in_key(baseline: Job) -> str:
    """Returns a key that is equal for baselines that differ only in their batch size."""
    return cache.digest(baseline.row.device, baseline.row.params)


def _profile(
    job: Job, server: ForkServer, measure_options: MeasureOptions, progress: Progress
) -> None:
    """Profiles a row in a new worker, since a profiler slows its process even after it stops."""
    row = job.row
    words = f"{row.model[-60:]} {row.name} {row.device} {row.group_label} {row.setting}"
    name = "-".join([*re.findall("[A-Za-z0-9]+", words), row.id[:6]])
    stem = Path(measure_options.profile or ".").resolve() / name
    try:
        built = server.call(job.build, measure_options.timeout_s)
        with rounds.load(server, job, built, measure_options.timeout_s) as worker:
            runner_in(worker).profile(stem)
        progress.note(f"      profile: {shortest(stem)}.json and .txt")
    except RowFailure as failure:
        progress.note(f"{row.name} could not be profiled: {failure}")


def _run_finals(
    jobs: dict[str, Job],
    server: ForkServer,
    file: ResultFile,
    measure_options: MeasureOptions,
    progress: Progress,
) -> None:
    """Times the leader against each close rival. The winner of a final is the next leader."""
    rows = [file.rows[row_id] for row_id in jobs]
    met = [{final.first, final.second} for final in file.finals if final.first in jobs]
    while measure_options.final_pairs and len(met) < MAX_FINALS_PER_GROUP:
        leaders = ranking.leaders(rows, file.finals, file.limits)
        rivals = [row for row in leaders[1:] if {leaders[0].id, row.id} not in met]
        if not rivals:
            return
        leader, rival = leaders[0], rivals[0]
        met.append({leader.id, rival.id})
        progress.start_final(leader, rival)
        try:
            pair = jobs[leader.id], jobs[rival.id]
            file.add_final(
                rounds.run_final(
                    server, *pair, measure_options.final_pairs, measure_options.timeout_s
                )
            )
        except RowFailure as failure:
            progress.note(f"The final could not be held, so both stay in the lead: {failure}")
