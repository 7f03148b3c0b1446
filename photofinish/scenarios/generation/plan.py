"""Plans a prepared language model's jobs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from photofinish.interfaces import LanguageModel, Variant
from photofinish.loading.language_source import Source
from photofinish.measure.jobs import MIN_MEMORY_SHARE, Job, planned_row
from photofinish.report.ceilings import past_bandwidth_ceiling, past_compute_ceiling
from photofinish.request import BASELINE, PlannedVariant, Request
from photofinish.results.schema import LENGTHS, Row
from photofinish.scenarios.generation import calls, export_check
from photofinish.scenarios.generation.figures import figures, with_shares
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.generation.quality import ERROR_LIMITS, judge
from photofinish.scenarios.generation.scenario import check_prompt_options
from photofinish.scenarios.generation.specs import MAX_REQUESTS, Prepared, RowSpec
from photofinish.scenarios.scenario import Exporter, Planner, Sweep
from photofinish.scenarios.variants import choose_variants, unopened_candidates
from photofinish.storage.cache import digest


def plan(prepared: Prepared, sweep: Sweep) -> Iterator[Job]:
    """Plans length by length and from the smallest batch up, each baseline before its variants."""
    settings = {"threads": sweep.threads}

    def job(lengths: Lengths, planned: PlannedVariant, batch_size: int) -> Job:
        place = (Prepared.scenario, prepared.name, planned.device, batch_size)
        params, baseline = vars(lengths) | settings | prepared.params, prepared.baselines
        # Only 4 bits calibrate on more than the few tokens that the hash of the data covers.
        calibrates = planned.precision == "int4" and prepared.calibration_id
        own = params | ({"calibration_data": prepared.calibration_id} if calibrates else {})
        row = planned_row(
            planned.unavailable,
            id=digest(place, planned.variant, own),
            baseline_id=digest(place, baseline[planned.device].variant, params),
            params=own,
            scenario=Prepared.scenario,
            model=prepared.name,
            backend=planned.variant,
            device=planned.device,
            batch_size=batch_size,
            ceilings=prepared.ceilings.get((planned.device, planned.variant)),
            request=sweep.request_id,
        )
        spec = RowSpec(
            prepared=prepared,
            variant=planned.variant,
            device=planned.device,
            batch_size=batch_size,
            lengths=lengths,
            threads=sweep.threads,
        )
        precisions = (planned.precision, baseline[planned.device].precision)
        eager = dataclasses.replace(spec, variant=baseline[planned.device].variant)
        return Job(
            eager_spec=eager,
            min_memory_share=1 if row.is_baseline else MIN_MEMORY_SHARE,
            row=row,
            threads=sweep.threads,
            build=calls.build(spec),
            workload=calls.open_workload(spec),
            judge=functools.partial(
                judge, arithmetic=max(precisions, key=ERROR_LIMITS.__getitem__)
            ),
            figures=functools.partial(figures, lengths=lengths),
            requests=min(math.ceil(prepared.prompts / batch_size), MAX_REQUESTS),
            times_every_request=bool(prepared.prompts),
        )

    return (
        job(lengths, planned, batch_size)
        for lengths in prepared.sweep
        for device, batch_sizes in sweep.sizes.items()
        for batch_size in batch_sizes
        for planned in prepared.planned_variants
        if planned.device == device
    )


def unusable_limits(prepared: Prepared) -> dict[str, str]:
    """Gives the reason for each limit on a figure that no row of this model will have."""
    reasons = {"max_f1_drop": "it generates text"}
    if not prepared.windows:
        reasons["max_perplexity_rise"] = "random weights have no perplexity"
        reasons["max_kl"] = "random weights are not scored on a text"
    return reasons


def with_ceilings(row: Row, ceiling: Callable[[str], float]) -> Row:
    """Computes the row's shares again, after measuring each ceiling that it has passed."""
    if (ceilings := row.ceilings) is None:
        return row
    if past_bandwidth_ceiling(row):
        best = max(ceilings.bandwidth_gb_s, ceiling("bandwidth"))
        ceilings = dataclasses.replace(ceilings, bandwidth_gb_s=best)
    if ceilings.tflops and past_compute_ceiling(row):
        ceilings = dataclasses.replace(
            ceilings, tflops=max(ceilings.tflops, ceiling(row.ran["activations"]))
        )
    return with_shares(dataclasses.replace(row, ceilings=ceilings))


def unbuilt(
    name: str, request: Request, devices: Sequence[str], known: Mapping[str, Variant]
) -> Prepared:
    """Stands in for a model that fits the device in FP32 and takes every length."""
    check_prompt_options(request)
    baselines = dict.fromkeys(devices, request.baseline or BASELINE)
    variants = list(choose_variants(known, request.backends, baselines, generates=True))
    variants += unopened_candidates(request.candidates, devices)
    return Prepared(
        name=name,
        source=Source(
            model=LanguageModel(checkpoint=name),
            folder=".",
            random_weights=True,
            trust_remote_code=False,
        ),
        sweep=[Lengths(**each) for each in request.lengths],
        params={"prompts": {"name": Path(request.prompts).name}} if request.prompts else {},
        planned_variants=variants,
        baselines={on: next(each for each in variants if each.device == on) for on in devices},
    )


PLANNER = Planner(
    plan=plan,
    unbuilt=unbuilt,
    case_of=lambda row: f"{row.group_label}, {row.setting}",
    varying_params=(*LENGTHS, "calibration_data"),
    unusable_limits=unusable_limits,
    with_ceilings=with_ceilings,
    exporter=Exporter(
        pack=calls.pack,
        trial=export_check.trial,
        verify=calls.verify,
        describe=calls.describe,
        finding=export_check.finding,
    ),
)
