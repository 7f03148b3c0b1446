"""Measures planned rows group by group, and then holds the finals and takes the profiles."""

import contextlib
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from photofinish.errors import RowFailure
from photofinish.measure import rounds
from photofinish.measure.builds import Builds
from photofinish.measure.calls import runner_in
from photofinish.measure.finals import hold_finals
from photofinish.measure.jobs import Job
from photofinish.measure.options import MeasureOptions
from photofinish.measure.paired_group import PairedGroup
from photofinish.measure.progress import Progress
from photofinish.measure.row_loader import RowLoader
from photofinish.measure.score_once import ScoredVariants
from photofinish.processes.worker import ForkServer
from photofinish.results.writer import ResultFile
from photofinish.storage import cache
from photofinish.storage.paths import shortest

FINISHED = ("ok", "wrong")
# Under a time budget, building ahead may take this share of what is left.
BUILD_AHEAD_SHARE = 1 / 3


def measure(
    jobs: Sequence[Job],
    server: ForkServer,
    file: ResultFile,
    measure_options: MeasureOptions,
    progress: Progress,
    stand_ins: Sequence[Job] = (),
    is_wanted: Callable[[Job], bool] | None = None,
) -> None:
    """Adds each job's row to the file, unless it is finished. Each group's baseline comes first.

    Finals come after all rows, so that a time budget goes to the rows first. `stand_ins` are
    baselines of smaller batches that are measured elsewhere. `is_wanted` is asked just before a
    job's group, and a job that it turns down gets no row.
    """
    todo = unfinished(jobs, file)
    groups = [list(each) for _, each in itertools.groupby(jobs, lambda job: job.row.baseline_id)]
    progress.plan([job.row for job in jobs if job.row.id in todo])
    progress.show("building")
    builds = Builds(server, measure_options.timeout_s)
    with server.until(measure_options.with_share_of_time(BUILD_AHEAD_SHARE).deadline):
        builds.start_with([job for job in jobs if job.row.id in todo], usable_cores(file))
    last_good = {_stand_in_key(each): each for each in stand_ins}
    with cache.scratch() as kept:
        scored = None if measure_options.thorough else ScoredVariants(kept)
        for planned in groups:
            members = _wanted(planned, is_wanted) if is_wanted else planned
            progress.skip({job.row.id for job in planned} - {job.row.id for job in members})
            if not members:
                continue
            baseline, own = members[0], [job for job in members if job.row.id in todo]
            stand_in = last_good.get(key := _stand_in_key(baseline))
            progress.start_group()
            with cache.scratch() as folder:
                loader = RowLoader(
                    members, server, measure_options, folder, builds, scored, stand_in
                )
                is_last = planned is groups[-1]
                group = PairedGroup(loader, server, file, measure_options, progress, is_last)
                with contextlib.closing(group):
                    for rows in group.rows(own):
                        file.add(rows)
            progress.finish_group([file.rows[job.row.id] for job in own])
            if file.rows[baseline.row.id].status == "ok":
                last_good[key] = baseline
    for members in groups:
        by_id = {job.row.id: job for job in members if job.row.id in file.rows}
        hold_finals(by_id, builds, server, file, measure_options, progress)
    without_figures = unfinished(jobs, file)
    for job in jobs if measure_options.profile else ():
        if job.row.id not in without_figures:
            _profile(job, server, measure_options, progress)


def _wanted(group: Sequence[Job], is_wanted: Callable[[Job], bool]) -> list[Job]:
    """Keeps a group's wanted jobs, and those that they are checked against."""
    wanted = [job for job in group if is_wanted(job)]
    ids = {e for job in wanted for e in (job.row.id, job.row.baseline_id, job.checked_against)}
    return [job for job in group if job.row.id in ids]


def usable_cores(file: ResultFile) -> int:
    """Returns the cores that untimed work may use side by side."""
    return min((machine.cores or 1 for machine in file.machines.values()), default=1)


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
