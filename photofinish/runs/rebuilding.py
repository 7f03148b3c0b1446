"""The jobs behind rows of a result file, built again from the options that it records."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from photofinish.errors import InputError
from photofinish.measure.jobs import Job
from photofinish.processes.worker import ForkServer
from photofinish.request import Origin, Request
from photofinish.results import Machine, Row
from photofinish.runs.planning import differences
from photofinish.runs.run import check, jobs_for


def rebuild(
    rows: Sequence[Row], origin: Origin, server: ForkServer, folder: Path, for_export: bool = False
) -> tuple[list[Job], Machine]:
    """The rows are of one model and one request. Their ids prove that nothing has changed."""
    request = _request(rows, origin)
    (name,), devices, machine = check(request, server)
    planned = jobs_for(name, request, devices, machine, server, folder, for_export)
    jobs = {job.row.id: job for job in planned}
    for row in rows:
        if row.id not in jobs:
            changed = ", ".join(differences(planned[0].row, row)) or "variants"
            raise InputError(
                f"{row.model} is no longer what {origin.path.name} measured: it differs in "
                f"{changed}; restore the files and libraries of that run, or run it again"
            )
        if reason := jobs[row.id].row.reason:
            raise InputError(f"{row.name} cannot be built here: {reason}")
    return [jobs[row.id] for row in rows], machine


def _request(rows: Sequence[Row], origin: Origin) -> Request:
    row = rows[0]
    if (recorded := origin.results.requests.get(str(row.request))) is None:
        raise InputError(
            f"{origin.path.name} does not record how {row.model} was built; run it again"
        )
    if recorded.get("live") and not origin.live:
        raise InputError(
            f"{row.model} was a live module of another program; export it there with "
            "results.pick(export=...), or measure it as file.py:function"
        )
    folder = origin.path.resolve().parent / str(recorded.get("folder"))
    known = {field.name for field in dataclasses.fields(Request)}
    options: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in recorded.items() if k in known
    }
    return dataclasses.replace(
        Request(**options),
        models=(row.model,),
        generate="prompt_tokens" in row.params,
        batch_sizes=tuple({each.batch_size for each in rows}),
        threads=row.params.get("threads"),
        # A result file that was moved by itself is most likely used where its run was made.
        folder=str(folder) if _holds_the_files(folder, recorded, row) else str(Path.cwd()),
        live=origin.live,
        allow_pickle=origin.allow_pickle,
        trust_remote_code=origin.trust_remote_code,
    )


def _holds_the_files(folder: Path, recorded: dict[str, object], row: Row) -> bool:
    names = [row.model.partition(".py:")[0] + ".py" * (".py:" in row.model), recorded.get("data")]
    here = [str(name) for name in names if name and Path(str(name)).exists()]
    return folder.is_dir() and all((folder / name).exists() for name in here)
