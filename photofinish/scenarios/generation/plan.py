"""From a prepared language model to its jobs."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from photofinish.measure.jobs import MIN_MEMORY_SHARE, Job, planned_row
from photofinish.processes.remote import Call
from photofinish.request import PlannedVariant, Request
from photofinish.scenarios.generation.figures import figures
from photofinish.scenarios.generation.quality import ERROR_LIMITS, judge
from photofinish.scenarios.generation.specs import Lengths, Prepared, RowSpec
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

    def job(lengths: Lengths, planned_variant: PlannedVariant, batch_size: int) -> Job:
        place = (SCENARIO, prepared.name, planned_variant.device, batch_size)
        params, baseline = vars(lengths) | settings | prepared.params, prepared.baselines
        row = planned_row(
            planned_variant.unavailable,
            id=digest(place, planned_variant.variant, params),
            baseline_id=digest(place, baseline[planned_variant.device].variant, params),
            params=params,
            scenario=SCENARIO,
            model=prepared.name,
            backend=planned_variant.variant,
            device=planned_variant.device,
            batch_size=batch_size,
            ceilings=prepared.ceilings.get((planned_variant.device, planned_variant.variant)),
            request=request_id,
        )
        spec = RowSpec(
            prepared=prepared,
            variant=planned_variant.variant,
            device=planned_variant.device,
            batch_size=batch_size,
            lengths=lengths,
        )
        precisions = (planned_variant.precision, baseline[planned_variant.device].precision)
        eager = dataclasses.replace(spec, variant=baseline[planned_variant.device].variant)
        return Job(
            eager_spec=eager,
            min_memory_share=1 if row.is_baseline else MIN_MEMORY_SHARE,
            row=row,
            threads=threads,
            build=Call("photofinish.measure.jobs:Built"),
            workload=Call("photofinish.scenarios.generation.workload:open_workload", (spec,)),
            judge=functools.partial(
                judge, arithmetic=max(precisions, key=ERROR_LIMITS.__getitem__)
            ),
            figures=functools.partial(figures, lengths=lengths),
        )

    return [
        job(lengths, planned_variant, batch_size)
        for lengths in prepared.sweep
        for device, batch_sizes in sizes.items()
        for batch_size in batch_sizes
        for planned_variant in prepared.planned_variants
        if planned_variant.device == device
    ]


def unusable_limits(prepared: Prepared) -> dict[str, str]:
    """Gives the reason for each limit on a figure that no row of this model will have."""
    reasons = {"max_f1_drop": "it generates text"}
    if not prepared.windows:
        reasons["max_perplexity_rise"] = "random weights have no perplexity"
    return reasons
