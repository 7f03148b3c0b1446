"""From a prepared model to its jobs."""

import functools
from collections.abc import Iterable

from photofinish.cache import digest
from photofinish.errors import InputError
from photofinish.inference.quality import judge
from photofinish.inference.request import BASELINE, Cell, Entrant, Prepared, Request
from photofinish.measure.jobs import Job
from photofinish.processes.worker import Call
from photofinish.result_file import MACHINE_ID
from photofinish.results import Row

SCENARIO = "inference"


def plan(prepared: Prepared, request: Request, threads: int) -> list[Job]:
    """Device by device and from the smallest batch up, each baseline before its variants.

    A pruned row follows its unpruned twin, and the baseline is never pruned.
    """
    settings = {"threads": threads, "include_transfers": request.include_transfers}

    def job(model: Prepared, entrant: Entrant, batch_size: int) -> Job:
        place = (SCENARIO, prepared.name, entrant.device, batch_size)
        params = settings | model.params
        row = Row(
            id=digest(place, entrant.variant, params),
            baseline_id=digest(place, BASELINE, settings | prepared.params),
            machine=MACHINE_ID,
            params=params,
            scenario=SCENARIO,
            model=prepared.name,
            backend=entrant.variant,
            device=entrant.device,
            batch_size=batch_size,
            status="unavailable" if entrant.unavailable else "ok",
            reason=entrant.unavailable,
        )
        cell = Cell(
            prepared=model,
            variant=entrant.variant,
            device=entrant.device,
            batch_size=batch_size,
            threads=threads,
            include_transfers=request.include_transfers,
        )
        # PyTorch's default lets a GPU baseline's convolutions use TF32.
        tf32 = entrant.precision == "fp32" and entrant.device != "cpu"
        arithmetic = "tf32" if tf32 else entrant.precision
        return Job(
            row=row,
            checked_against=None if model is prepared else digest(place, BASELINE, params),
            threads=threads,
            build=Call("photofinish.inference.workload:build", (cell,)),
            workload=Call("photofinish.inference.workload:open_workload", (cell,)),
            judge=functools.partial(
                judge, scored=prepared.scored, labels=prepared.labels, arithmetic=arithmetic
            ),
        )

    return [
        job(model, entrant, batch_size)
        for device in dict.fromkeys(entrant.device for entrant in prepared.entrants)
        for batch_size in sorted(set(request.batch_sizes))
        for entrant in prepared.entrants
        if entrant.device == device
        for model in filter(None, (prepared, prepared.pruned))
    ]


def refuse_mixing(planned: Row, earlier: Iterable[Row]) -> None:
    """Rows of one model in one file must come from the same weights, data and settings."""
    for row in earlier:
        if (row.scenario, row.model) == (planned.scenario, planned.model):
            keys = [key for key in row.params | planned.params if key != "pruning"]
            if changed := [key for key in keys if row.params.get(key) != planned.params.get(key)]:
                raise InputError(
                    f"the file's rows for {row.model} differ from this run's in "
                    f"{', '.join(changed)}; repeat the first run's options, or leave out --resume "
                    "and write to another file"
                )
