"""A run of the inference scenario, model by model."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from photofinish import cache
from photofinish.errors import InputError, RowFailure
from photofinish.inference.plan import plan, refuse_mixing
from photofinish.inference.request import Request
from photofinish.measure.heats import Effort, measure
from photofinish.measure.jobs import Job
from photofinish.processes.worker import Call, ForkServer
from photofinish.progress import Progress
from photofinish.result_file import ResultFile
from photofinish.results import Machine


def run(request: Request, effort: Effort, server: ForkServer, file: ResultFile) -> Iterator[str]:
    """Yields each model's name as soon as its rows are in the file.

    A model that cannot be prepared does not stop the others; its error is raised at the end.
    """
    names, devices, machine = check(request, server)
    file.set_machine(machine)
    refused: list[InputError | RowFailure] = []
    for name in names:
        with cache.scratch() as folder, contextlib.closing(Progress()) as progress:
            progress.note(f"Preparing {name}")
            try:
                jobs, notes = jobs_for(name, request, devices, machine, server, folder)
            except (InputError, RowFailure) as error:
                refused.append(error)
                if len(names) > 1:
                    progress.note(f"Leaving out {name}: {error}")
                continue
            for note in notes:
                progress.note(note)
            refuse_mixing(jobs[0].row, file.rows.values())
            measure(jobs, server, file, effort, progress)
        yield name
    if refused:
        raise refused[0]


def check(request: Request, server: ForkServer) -> tuple[list[str], list[str], Machine]:
    return server.call(Call("photofinish.inference.prepare:check", (request,)))


def jobs_for(
    name: str,
    request: Request,
    devices: Sequence[str],
    machine: Machine,
    server: ForkServer,
    folder: Path,
) -> tuple[list[Job], list[str]]:
    """The model's jobs, which need `folder` while they run, and notes for the user."""
    call = Call("photofinish.inference.prepare:prepare", (name, request, devices, machine, folder))
    # With its output shown and no time limit, since it may have to download.
    prepared = server.call(call, quiet=False)
    return plan(prepared, request, request.threads or machine.cores or 1), prepared.notes
