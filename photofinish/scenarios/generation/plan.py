"""From a prepared language model to its jobs."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from photofinish.measure.jobs import LEAST_SHARE, Job, planned_row
from photofinish.processes.worker import Call
from photofinish.request import Entrant, Request
from photofinish.scenarios.generation.figures import figures
from photofinish.scenarios.generation.quality import ERROR_LIMITS, judge
from photofinish.scenarios.generation.specs import Cell, Lengths, Prepared
from photofinish.storage.cache import digest

SCENARIO = "generation"


def plan(
    prepared: Prepared,
    request: Request,
    threads: int,
    sizes: Mapping[str, Sequence[int]],
    request_id: str | None = None,
) -> list[Job]:
    """Length by length and from the smallest batch up, each baseline before its variants."""
    settings = {"threads": threads}

    def job(lengths: Lengths, entrant: Entrant, batch_size: int) -> Job:
        place = (SCENARIO, prepared.name, entrant.device, batch_size)
        params, baseline = vars(lengths) | settings | prepared.params, prepared.baselines
        row = planned_row(
            entrant.unavailable,
            id=digest(place, entrant.variant, params),
            baseline_id=digest(place, baseline[entrant.device].variant, params),
            params=params,
            scenario=SCENARIO,
            model=prepared.name,
            backend=entrant.variant,
            device=entrant.device,
            batch_size=batch_size,
            ceilings=prepared.ceilings.get((entrant.device, entrant.variant)),
            request=request_id,
        )
        cell = Cell(
            prepared=prepared,
            variant=entrant.variant,
            device=entrant.device,
            batch_size=batch_size,
            lengths=lengths,
        )
        precisions = (entrant.precision, baseline[entrant.device].precision)
        eager = dataclasses.replace(cell, variant=baseline[entrant.device].variant)
        return Job(
            twin=Call("photofinish.estimation.row_traces:generation", (eager,)),
            least_share=1 if row.is_baseline else LEAST_SHARE,
            row=row,
            threads=threads,
            build=Call("photofinish.measure.jobs:Built"),
            workload=Call("photofinish.scenarios.generation.workload:open_workload", (cell,)),
            judge=functools.partial(
                judge, arithmetic=max(precisions, key=ERROR_LIMITS.__getitem__)
            ),
            figures=functools.partial(figures, lengths=lengths),
        )

    return [
        job(lengths, entrant, batch_size)
        for lengths in prepared.sweep
        for device, batch_sizes in sizes.items()
        for batch_size in batch_sizes
        for entrant in prepared.entrants
        if entrant.device == device
    ]


def unusable_limits(prepared: Prepared) -> dict[str, str]:
    """Gives the reason for each limit on a figure that no row of this model will have."""
    reasons = {"max_f1_drop": "it generates text"}
    if not prepared.windows:
        reasons["max_perplexity_rise"] = "random weights have no perplexity"
    return reasons
