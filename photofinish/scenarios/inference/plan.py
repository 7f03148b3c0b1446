"""From a prepared model to its jobs."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from photofinish.measure.jobs import MIN_MEMORY_SHARE, Job, Outputs, planned_row, wrong_size
from photofinish.processes.remote import Call
from photofinish.quality.check import judge
from photofinish.quality.distances import sketch
from photofinish.request import BASELINE, PlannedVariant, Request
from photofinish.results.schema import Quality, Sketch
from photofinish.scenarios.inference.specs import CHECKED_EXAMPLES, Prepared, RowSpec
from photofinish.storage.cache import digest

SCENARIO = "inference"


def plan(
    prepared: Prepared,
    request: Request,
    threads: int,
    sizes: Mapping[str, Sequence[int]],
    request_id: str | None = None,
) -> list[Job]:
    """Device by device and from the smallest batch up, each baseline before its variants.

    A pruned row follows its unpruned twin, and the baseline is never pruned.
    """
    settings = {"threads": threads, "include_transfers": request.include_transfers}

    def job(model: Prepared, planned_variant: PlannedVariant, batch_size: int) -> Job:
        place = (SCENARIO, prepared.name, planned_variant.device, batch_size)
        params = settings | model.params
        reason = wrong_size(prepared.fixed_batch_size, batch_size) or planned_variant.unavailable
        row = planned_row(
            reason,
            id=digest(place, planned_variant.variant, params),
            baseline_id=digest(place, prepared.baseline, settings | prepared.params),
            params=params,
            scenario=SCENARIO,
            model=prepared.name,
            backend=planned_variant.variant,
            device=planned_variant.device,
            batch_size=batch_size,
            request=request_id,
            warnings=prepared.behaviour.warnings,
            reference=prepared.reference if planned_variant.variant == prepared.baseline else [],
        )
        spec = RowSpec(
            prepared=model,
            variant=planned_variant.variant,
            device=planned_variant.device,
            batch_size=batch_size,
            threads=threads,
            include_transfers=request.include_transfers,
        )
        eager = dataclasses.replace(spec, prepared=prepared, variant=prepared.baseline)
        traceable = prepared.baseline == BASELINE
        return Job(
            eager_spec=eager if traceable else None,
            min_memory_share=1 if row.is_baseline else MIN_MEMORY_SHARE,
            diagnosed=row.is_baseline,
            row=row,
            checked_against=None if model is prepared else digest(place, prepared.baseline, params),
            threads=threads,
            build=Call("photofinish.scenarios.inference.workload:build", (spec,)),
            workload=Call("photofinish.scenarios.inference.workload:open_workload", (spec,)),
            judge=functools.partial(
                _judge, model, arithmetic(planned_variant.precision, planned_variant.device)
            ),
            sketch=functools.partial(_sketches, count=prepared.inputs.count),
        )

    return [
        job(model, planned_variant, batch_size)
        for device, batch_sizes in sizes.items()
        for batch_size in batch_sizes
        for planned_variant in prepared.planned_variants
        if planned_variant.device == device
        for model in filter(None, (prepared, prepared.pruned))
    ]


def unusable_limits(prepared: Prepared) -> dict[str, str]:
    """Gives the reason for each limit on a figure that no row of this model will have."""
    reasons = {"max_perplexity_rise": "it generates no text"}
    if prepared.labels is None:
        reasons["max_f1_drop"] = "F1 needs trained weights and labelled --data"
    if prepared.classifies is False:
        reasons["min_agreement"] = "it predicts no classes"
    return reasons


def _judge(
    prepared: Prepared, arithmetic: str, outputs: Outputs, reference: Outputs, expected: Outputs
) -> tuple[Quality, str | None]:
    behaviour = prepared.behaviour
    quality, fault = judge(
        outputs,
        reference,
        expected,
        scored=prepared.scored,
        labels=prepared.labels,
        weights=prepared.weights,
        arithmetic=arithmetic,
        classifies=prepared.classifies,
        scores_output=prepared.scores_output,
        padding=behaviour.padding,
        noise=behaviour.noise,
    )
    if fault and behaviour.keeps_state:
        fault = f"the model keeps state between calls, and this variant does not follow it: {fault}"
    return quality, fault


def _sketches(outputs: Outputs, count: int) -> list[Sketch]:
    """Sketches the first examples, or the first batch of an output that has no row for each."""
    return [sketch(e, min(CHECKED_EXAMPLES, count) if len(e) == count else 1) for e in outputs]


def arithmetic(precision: str, device: str) -> str:
    """PyTorch's default lets a GPU baseline's convolutions use TF32."""
    return "tf32" if precision == "fp32" and device != "cpu" else precision
