"""Plans the jobs of stored rows again, from the options that their result file records."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from photofinish.errors import InputError
from photofinish.measure.jobs import Job
from photofinish.processes.worker import ForkServer
from photofinish.request import Origin, Request
from photofinish.results.schema import Machine, Row
from photofinish.runs.planning import OUTPUTS, differences, has_other_outputs
from photofinish.runs.run import check, jobs_for

# A rebuilt row is not scored again, so it needs no metric, which may have lived in another program.
OF_THE_METRIC = ("metric", "metric_code")


def rebuild(
    rows: Sequence[Row], origin: Origin, server: ForkServer, folder: Path, for_export: bool = False
) -> tuple[list[Job], Machine]:
    """Plans the jobs of rows that share a model and a request, unless that model has changed."""
    request = _request(rows, origin)
    (name,), devices, machine = check(request, server)
    planned = jobs_for(name, request, devices, machine, server, folder, for_export)
    jobs = {_place(job.row): job for job in planned}
    baselines = {row.id: row for row in origin.results.rows if row.is_baseline}
    for row in rows:
        job = jobs.get(_place(row), planned[0])
        changed = [key for key in differences(job.row, row) if key not in OF_THE_METRIC]
        if request.from_first_release:
            # The first release hashed code in another way, and recorded less.
            changed = [key for key in changed if key != "code" and key in row.params]
        if not changed and has_other_outputs(planned[0].row, baselines.get(row.baseline_id, row)):
            changed = [OUTPUTS]
        if changed or _place(row) not in jobs:
            raise InputError(
                f"{row.model} is no longer what {origin.path.name} measured: it differs in "
                f"{', '.join(changed) or 'variants'}; restore the files, settings and libraries of "
                "that run, or run it again"
            )
        if job.row.reason:
            raise InputError(f"{row.name} cannot be built here: {job.row.reason}")
    return [jobs[_place(row)] for row in rows], machine


def _place(row: Row) -> tuple[str, ...]:
    return row.name, row.device, row.group_label, row.setting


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
        scenario=row.scenario,
        batch_sizes=tuple({each.batch_size for each in rows}),
        threads=row.params.get("threads"),
        # A result file that was moved by itself is most likely used where its run was made.
        folder=str(folder) if _holds_the_files(folder, recorded, row) else str(Path.cwd()),
        live=origin.live,
        metric=None,
        had_metric=bool(recorded.get("metric")),
        sample_every_class=bool(recorded.get("sample_every_class")),
        allow_pickle=origin.allow_pickle,
        trust_remote_code=origin.trust_remote_code,
    )


def _holds_the_files(folder: Path, recorded: dict[str, object], row: Row) -> bool:
    names = [row.model.partition(".py:")[0] + ".py" * (".py:" in row.model), recorded.get("data")]
    here = [str(name) for name in names if name and Path(str(name)).exists()]
    return folder.is_dir() and all((folder / name).exists() for name in here)
