"""A run of the inference scenario, model by model."""

import contextlib
from collections.abc import Iterator

from photofinish import cache
from photofinish.inference.plan import plan, refuse_mixing
from photofinish.inference.request import Request
from photofinish.measure.heats import Effort, measure
from photofinish.processes.worker import Call, ForkServer
from photofinish.progress import Progress
from photofinish.result_file import ResultFile


def run(request: Request, effort: Effort, server: ForkServer, file: ResultFile) -> Iterator[str]:
    """Yields each model's name as soon as its rows are in the file."""
    names, devices, machine = server.call(Call("photofinish.catalog:check", (request,)))
    machine_id = file.machine_id(machine)
    threads = request.threads or machine.cores
    for name in names:
        with cache.scratch() as folder, contextlib.closing(Progress()) as progress:
            progress.note(f"Preparing {name}")
            arguments = (name, request, devices, machine, folder)
            # With its output shown and no time limit, since it may have to download.
            prepared = server.call(
                Call("photofinish.inference.prepare:prepare", arguments), quiet=False
            )
            for note in prepared.notes:
                progress.note(note)
            jobs = plan(prepared, request, machine_id, threads)
            refuse_mixing(jobs[0].row, file.rows.values())
            measure(jobs, server, file, effort, progress)
        yield name
