"""Carries out a run, model by model: it prepares, plans, measures and diagnoses."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from photofinish.errors import InputError, OutOfTime, RowFailure
from photofinish.measure.jobs import Job
from photofinish.measure.options import MeasureOptions
from photofinish.measure.progress import Progress
from photofinish.measure.schedule import measure
from photofinish.processes.torchrun import world_size
from photofinish.processes.worker import ForkServer
from photofinish.request import Request
from photofinish.results import ranking
from photofinish.results.schema import Machine, Row
from photofinish.results.writer import ResultFile
from photofinish.runs import calls
from photofinish.runs.advice import add_diagnoses
from photofinish.runs.batch_search import searched_sizes
from photofinish.runs.ceilings import DeviceCeilings
from photofinish.runs.planning import asked_sizes, plan, refuse_mixing
from photofinish.runs.preflight import run_preflight
from photofinish.runs.server import load_for_preparing, load_for_rows
from photofinish.scenarios.scenario import Draft, FirstStage, Preparation, Prepared
from photofinish.scenarios.table import SCENARIOS, planner_of
from photofinish.storage import cache

# A short --timeout is meant for rows, so building the model always gets this long.
MIN_PREPARE_S = 30.0
# Under a time budget, searching for batch sizes and estimating may take these shares of it.
SEARCH_SHARE, PREFLIGHT_SHARE = 1 / 4, 1 / 10


def run(
    request: Request,
    measure_options: MeasureOptions,
    server: ForkServer,
    file: ResultFile,
    check_prepared: Callable[[Any], None] | None = None,
) -> Iterator[tuple[str, str]]:
    """Yields each model's scenario and name as soon as its rows are in the file.

    A model that cannot be prepared does not stop the others; its error is raised at the end.
    `check_prepared` may refuse a prepared model, as the caller of a live module does.
    """
    with in_time(server, measure_options.deadline, "any model"):
        names, devices, machine = check(request, server)
    if measure_options.profile:
        measure_options.profile.mkdir(parents=True, exist_ok=True)
    file.set_machine(machine)
    threads, request_id = threads_for(request, machine), record(request, file)
    refused: list[InputError | RowFailure] = []
    for index, name in enumerate(names):
        with cache.scratch() as folder, contextlib.closing(Progress()) as progress:
            progress.note(f"Preparing {name}")
            preparation = Preparation(
                name=name, request=request, devices=devices, machine=machine, folder=folder
            )
            try:
                with in_time(server, measure_options.deadline, name):
                    prepared = prepare(preparation, server, measure_options.timeout_s)
                if len(names) == 1:
                    _refuse_unusable_limits(prepared, measure_options.typed_limits)
                if check_prepared:
                    check_prepared(prepared)
            except (InputError, RowFailure) as error:
                refused.append(error)
                if len(names) > 1:
                    progress.note(f"Leaving out {name}: {error}")
                continue
            for note in prepared.notes:
                progress.note(note)
            sizes = asked_sizes(prepared, request)
            refuse_mixing(plan(prepared, request, threads, sizes)[0].row, file.rows.values())
            # The models share a time budget equally, and what one leaves goes to the next.
            own = measure_options.with_share_of_time(1 / (len(names) - index))
            if request.batch_sizes == "auto" and not prepared.fixed_batch_size:
                with server.until(own.with_share_of_time(SEARCH_SHARE).deadline):
                    sizes = searched_sizes(prepared, request, threads, server, file, own, progress)
            jobs = plan(prepared, request, threads, sizes, request_id)
            with server.until(own.deadline):
                try:
                    scenario = _measure_stages(
                        jobs, preparation, prepared, server, file, own, progress
                    )
                except RowFailure as error:
                    refused.append(error)
                    continue
        yield scenario, name
    if refused:
        raise refused[0]


def _measure_stages(
    jobs: Sequence[Job],
    preparation: Preparation,
    prepared: Prepared,
    server: ForkServer,
    file: ResultFile,
    options: MeasureOptions,
    progress: Progress,
) -> str:
    """Measures the jobs, and any second stage. Returns the scenario whose rows are the answer."""
    request = preparation.request
    if not (second := SCENARIOS[request.scenario].second_stage):
        complete(jobs, prepared, server, file, options, progress)
        return prepared.scenario
    by_id, exporter = {job.row.id: job for job in jobs}, planner_of(prepared).exporter
    assert exporter

    def measured() -> list[Row]:
        return [file.rows[row_id] for row_id in by_id if row_id in file.rows]

    def is_wanted(job: Job) -> bool:
        return options.thorough or second.is_worth_measuring(
            job.row, measured(), request, file.limits
        )

    def pack(row: Row, folder: Path) -> Draft:
        build = by_id[row.id].build
        artifact = server.call(build, options.timeout_s).artifact
        return server.call(exporter.pack(build.args[0], artifact, folder, []), options.timeout_s)

    first_options = second.first_options(options)
    with server.until(first_options.deadline):
        complete(jobs, prepared, server, file, first_options, progress, is_wanted=is_wanted)
    first = FirstStage(
        request=request,
        request_id=str(jobs[0].row.request),
        rows=measured(),
        folder=preparation.folder,
        pack=pack,
        server=server,
        file=file,
        options=options,
        progress=progress,
    )
    second.measure(first)
    return request.scenario


@contextlib.contextmanager
def in_time(server: ForkServer, deadline: float, subject: str) -> Iterator[None]:
    """Holds a step that comes before every row to the time budget."""
    try:
        with server.until(deadline):
            yield
    except OutOfTime:
        reason = f"the time budget ended before {subject} was prepared; raise --time-budget"
        raise OutOfTime(reason) from None


def _refuse_unusable_limits(prepared: Prepared, typed: Sequence[str]) -> None:
    """Refuses a typed limit whose figure the model's rows will lack.

    Among several models, such a model is reported as not checked instead.
    """
    for limit, reason in planner_of(prepared).unusable_limits(prepared).items():
        if limit in typed:
            raise InputError(
                f"{ranking.flag_of(limit)} cannot be applied to {prepared.name}, since {reason}; "
                "leave it out"
            )


def complete(
    jobs: Sequence[Job],
    prepared: Prepared,
    server: ForkServer,
    file: ResultFile,
    measure_options: MeasureOptions,
    progress: Progress,
    stand_ins: Sequence[Job] = (),
    is_wanted: Callable[[Job], bool] | None = None,
) -> None:
    """Estimates, measures and diagnoses whole groups."""
    if measure_options.preflight:
        with server.until(measure_options.with_share_of_time(PREFLIGHT_SHARE).deadline):
            jobs = run_preflight(jobs, server, file, measure_options, progress)
    planner = planner_of(prepared)
    if planner.with_ceilings:
        ceilings = DeviceCeilings(server, measure_options.timeout_s)
        jobs = [ceilings.rechecking(job, planner.with_ceilings) for job in jobs]
    measure(jobs, server, file, measure_options, progress, stand_ins, is_wanted)
    jobs = [job for job in jobs if job.row.id in file.rows]
    planner.finish(jobs, file)
    add_diagnoses(jobs, prepared, server, file, measure_options, progress)


def threads_for(request: Request, machine: Machine) -> int:
    """Gives the threads for each process.

    Every process gets what a rank of the largest row does, so that more ranks use more cores.
    """
    launched = world_size() and request.processes
    sharing = (
        int(os.environ["LOCAL_WORLD_SIZE"])
        if launched
        else SCENARIOS[request.scenario].max_processes(request)
    )
    return request.threads or max((machine.cores or 1) // sharing, 1)


def check(request: Request, server: ForkServer) -> tuple[list[str], list[str], Machine]:
    return server.call(calls.check(request))


def jobs_for(
    name: str,
    request: Request,
    devices: Sequence[str],
    machine: Machine,
    server: ForkServer,
    folder: Path,
    for_export: bool = False,
) -> list[Job]:
    """Prepares a model and plans its jobs, which need `folder` while they run."""
    preparation = Preparation(
        name=name,
        request=request,
        devices=devices,
        machine=machine,
        folder=folder,
        for_export=for_export,
    )
    prepared = prepare(preparation, server)
    return plan(prepared, request, threads_for(request, machine), asked_sizes(prepared, request))


def prepare(
    preparation: Preparation, server: ForkServer, timeout_s: float = 6 * MeasureOptions.timeout_s
) -> Prepared:
    """Prepares a model in one worker, and lets its scenario check the result in another."""
    limit_s = max(timeout_s, MIN_PREPARE_S)
    load_for_preparing(preparation, server)
    # Its output is shown, and downloads and preprocessing may take any time.
    with server.spawn(limit_s, quiet=False) as worker:
        prepared = worker.call_while_it_writes(calls.prepare(preparation))
    load_for_rows(prepared, server)
    if check := planner_of(prepared).check_in_worker:
        server.call(check(prepared), limit_s)
    return prepared


def record(request: Request, file: ResultFile) -> str:
    """Keeps the options that were given, from which a row can be built again.

    The folder is kept as seen from the result file, so that a project can move as a whole.
    """
    folder = os.path.relpath(Path(request.folder or ".").resolve(), file.path.parent)
    usual = dataclasses.asdict(Request(models=()))
    given = dataclasses.asdict(request) | {"folder": folder, "live": request.live and "yes"}
    del given["live_metric"]
    options = {key: value for key, value in given.items() if value != usual[key]}
    if scenario := options.pop("scenario", None):
        # Format 1 names the scenario by its command.
        options[SCENARIOS[scenario].command] = True
    # Its absence marks a request of the first release.
    options["sample_every_class"] = request.sample_every_class
    file.requests[request_id := cache.digest(options)] = options
    return request_id
