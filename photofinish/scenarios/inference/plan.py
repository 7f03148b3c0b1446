"""Plans a prepared model's jobs, and says how each is judged."""

import dataclasses
import functools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from photofinish.datasets.store import Store
from photofinish.interfaces import Variant
from photofinish.measure.jobs import MIN_MEMORY_SHARE, Job, Outputs, planned_row, wrong_size
from photofinish.quality.distances import sketch
from photofinish.request import BASELINE, PlannedVariant, Request
from photofinish.results.ranking import STAND_INS
from photofinish.results.schema import Quality, Sketch
from photofinish.scenarios.inference import calls, export_trial, remedies, requests
from photofinish.scenarios.inference.specs import (
    CHECKED_EXAMPLES,
    SCORER_FILE,
    Prepared,
    RowSpec,
)
from photofinish.scenarios.scenario import Exporter, Planner, Sweep
from photofinish.scenarios.variants import arithmetic, choose_variants, unopened_candidates
from photofinish.storage.cache import digest

# These params put into words what the hashes cover, so rewording one must not change a row's id.
DESCRIPTIONS = ("baseline", "preprocessing", "classes", "unreadable", "calibration", "dataset")
# Where requests differ in size, a typical one is estimated. The baseline needs more than that, so
# the estimate is only a lower bound.
TYPICAL_REQUEST_SHARE = 0.99


def plan(prepared: Prepared, sweep: Sweep) -> Iterator[Job]:
    """Plans device by device and from the smallest batch up, each baseline before its variants.

    A pruned row follows the same variant's unpruned row, and the baseline is never pruned.
    """
    transfers = sweep.request.include_transfers
    settings = {"threads": sweep.threads, "include_transfers": transfers}
    layout, free = prepared.layout, bool(prepared.inputs.free)
    steady = not (prepared.behaviour.noise or prepared.behaviour.keeps_state)
    can_estimate = prepared.baseline == BASELINE and not (layout.counted or layout.decodes)
    baseline_share = TYPICAL_REQUEST_SHARE if free else 1

    @functools.cache
    def row_id(device: str, batch_size: int, variant: str, pruned: bool) -> str:
        params = prepared.pruned.params if pruned and prepared.pruned else prepared.params
        hashed = {key: value for key, value in params.items() if key not in DESCRIPTIONS}
        group = (Prepared.scenario, prepared.name, device, batch_size, settings)
        return digest(group, variant, hashed)

    def job(model: Prepared, planned: PlannedVariant, batch_size: int) -> Job:
        id_of, pruned = functools.partial(row_id, planned.device, batch_size), model is not prepared
        row = planned_row(
            wrong_size(prepared.fixed_batch_size, batch_size) or planned.unavailable,
            id=id_of(planned.variant, pruned),
            baseline_id=id_of(prepared.baseline, False),
            params=settings | model.params,
            scenario=Prepared.scenario,
            model=prepared.name,
            backend=planned.variant,
            device=planned.device,
            batch_size=batch_size,
            request=sweep.request_id,
            warnings=prepared.behaviour.warnings,
            reference=prepared.reference if planned.variant == prepared.baseline else [],
        )
        spec = RowSpec(
            prepared=model,
            variant=planned.variant,
            device=planned.device,
            batch_size=batch_size,
            threads=sweep.threads,
            include_transfers=transfers,
        )
        eager = dataclasses.replace(spec, prepared=prepared, variant=prepared.baseline)
        return Job(
            row=row,
            threads=sweep.threads,
            build=calls.build(spec),
            workload=calls.open_workload(spec),
            judge=functools.partial(_judge, model, planned),
            sketch=functools.partial(_sketches, count=prepared.inputs.count),
            checked_against=id_of(prepared.baseline, True) if pruned else None,
            eager_spec=eager if can_estimate else None,
            min_memory_share=baseline_share if row.is_baseline else MIN_MEMORY_SHARE,
            diagnosed=row.is_baseline,
            model_bytes=prepared.module_bytes if planned.parallel_builds else None,
            # A GPU plans its kernels for each new shape, which scoring all requests gets done.
            scores_once=steady
            and not (layout.padding_matters or (free and planned.device != "cpu")),
            requests=requests.request_count(prepared, batch_size),
        )

    return (
        job(model, planned, batch_size)
        for device, batch_sizes in sweep.sizes.items()
        for batch_size in batch_sizes
        for planned in prepared.planned_variants
        if planned.device == device
        for model in filter(None, (prepared, prepared.pruned))
    )


def unbuilt(
    name: str, request: Request, devices: Sequence[str], known: Mapping[str, Variant]
) -> Prepared:
    """Stands in for a PyTorch model that suits every variant and takes any batch size."""
    baselines = dict.fromkeys(devices, BASELINE)
    variants = choose_variants(known, request.backends, baselines)
    empty = Store(folder=Path(), fields={}, count=0, digest="", unreadable={})
    own = unopened_candidates(request.candidates, devices)
    prepared = Prepared(name=name, planned_variants=[*variants, *own], inputs=empty)
    pruned = dataclasses.replace(prepared, params={"pruning": pruning_of(request)})
    return dataclasses.replace(prepared, pruned=pruned if request.prune else None)


def pruning_of(request: Request) -> str:
    return f"{(request.prune or 0) * 100:g}% {request.prune_method}"


def unusable_limits(prepared: Prepared) -> dict[str, str]:
    """Gives the reason for each limit on a figure that no row of this model will have."""
    reasons = dict.fromkeys(("max_perplexity_rise", "max_kl"), "it generates no text")
    if prepared.labels is None and "f1" not in prepared.metrics:
        reasons["max_f1_drop"] = "F1 needs trained weights and labelled --data"
        if prepared.metrics:
            reasons["max_f1_drop"] = "it has no F1 of classes, and --max-metric-drop is its limit"
    if prepared.classifies is False and not prepared.layout.compares_answers("free"):
        reasons["min_agreement"] = "it predicts no classes"
    return reasons


def _judge(
    prepared: Prepared,
    planned: PlannedVariant,
    outputs: Outputs,
    reference: Outputs,
    expected: Outputs,
) -> tuple[Quality, str | None]:
    # A dry run plans too, and should not wait for SciPy.
    from photofinish.quality.check import judge, judge_answers

    behaviour, params, add_metrics, outputs_read = prepared.behaviour, prepared.params, None, None
    if prepared.metrics:
        scorer = pickle.loads(prepared.module_file.with_name(SCORER_FILE).read_bytes())
        add_metrics, outputs_read = scorer.add_metrics, scorer.task and scorer.task.outputs_read
    if prepared.layout.compares_answers(planned.shapes):
        return judge_answers(
            outputs, reference, expected, scored=prepared.scored, add_metrics=add_metrics
        )
    quality, fault = judge(
        outputs,
        reference,
        expected,
        scored=prepared.scored,
        labels=prepared.labels,
        weights=prepared.weights,
        arithmetic=arithmetic(planned.precision, planned.device),
        classifies=prepared.classifies,
        scores_output=prepared.scores_output,
        padding=behaviour.padding,
        noise=behaviour.noise,
        metric=pickle.loads(prepared.pickled_metric) if prepared.pickled_metric else None,
        estimates_loss=not params.get("random_weights") and params.get("dataset") not in STAND_INS,
        add_metrics=add_metrics,
        outputs_read=outputs_read,
    )
    if fault and behaviour.keeps_state:
        fault = f"the model keeps state between calls, and this variant does not follow it: {fault}"
    return quality, fault


def _sketches(outputs: Outputs, count: int) -> list[Sketch]:
    """Sketches the first examples, or the first batch of an output that has no row for each."""
    return [sketch(e, min(CHECKED_EXAMPLES, count) if len(e) == count else 1) for e in outputs]


PLANNER = Planner(
    plan=plan,
    unbuilt=unbuilt,
    varying_params=("pruning", *DESCRIPTIONS),
    unusable_limits=unusable_limits,
    check_in_worker=calls.check_fresh_worker,
    remedies=remedies.trials,
    exporter=Exporter(
        pack=calls.pack,
        trial=lambda _: export_trial.TRIAL,
        verify=calls.verify,
        describe=calls.describe,
        finding=export_trial.finding,
    ),
)
