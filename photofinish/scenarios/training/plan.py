"""Plans the jobs of a model that is prepared for training."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from photofinish.interfaces import Variant
from photofinish.measure.calls import nothing_to_build
from photofinish.measure.jobs import Job, planned_row, wrong_size
from photofinish.request import MAX_PROCESSES, Request
from photofinish.results.schema import RECIPE, SPREAD, Bound, Row
from photofinish.results.writer import ResultFile
from photofinish.scenarios.scenario import Planner, Sweep
from photofinish.scenarios.training import calls, launch, remedies
from photofinish.scenarios.training.figures import figures, judge, with_efficiency
from photofinish.scenarios.training.recipes import Recipe, recipes_for
from photofinish.scenarios.training.specs import DevicePlan, Prepared, RowSpec
from photofinish.storage.cache import digest

# A compiler saves activations, but never this much.
MIN_COMPILED_SHARE = 0.4
WATCH_S = 2.5


def plan(prepared: Prepared, sweep: Sweep) -> Iterator[Job]:
    """Plans device by device and from the smallest batch up, each baseline before its variants."""
    return (
        job(prepared, recipe, device, batch_size, sweep.threads, sweep.request_id)
        for device, batch_sizes in sweep.sizes.items()
        for batch_size in batch_sizes
        for recipe in prepared.device_plans[device].recipes
    )


def job(
    prepared: Prepared,
    recipe: Recipe,
    device: str,
    batch_size: int,
    threads: int,
    request_id: str | None,
) -> Job:
    baseline, shared = (
        prepared.device_plans[device].recipes[0],
        {"threads": threads} | prepared.params,
    )
    place = (Prepared.scenario, prepared.name, device, batch_size, baseline.name, shared)
    reason = wrong_size(prepared.fixed_batch_size, batch_size) or why_unavailable(
        prepared, recipe, device
    )
    spread = {"strategy": recipe.strategy, "world_size": recipe.processes}
    row = planned_row(
        reason,
        id=digest(place, recipe.name),
        baseline_id=digest(place, baseline.name),
        params=shared
        | {key: getattr(recipe, key) for key in RECIPE}
        | (spread if recipe.strategy else {}),
        scenario=Prepared.scenario,
        model=prepared.name,
        backend=recipe.name,
        device=device,
        batch_size=batch_size,
        request=request_id,
    )
    spec = RowSpec(prepared=prepared, recipe=recipe, device=device, batch_size=batch_size)
    eager = replace(spec, recipe=replace(recipe, compile=False, graphs=False, workers=0))
    return Job(
        row=row,
        threads=threads,
        build=nothing_to_build(),
        workload=calls.open_workload(spec),
        judge=judge,
        stands_alone=True,
        figures=figures,
        eager_spec=eager,
        min_memory_share=MIN_COMPILED_SHARE if recipe.compile else 1,
        diagnosed=True,
        watch_s=WATCH_S,
        team=functools.partial(launch.start, spec, threads) if recipe.strategy else None,
    )


def why_unavailable(prepared: Prepared, recipe: Recipe, device: str) -> str | None:
    if recipe.graphs and not recipe.compile:
        return "+graphs is an option of the compile variants"
    if recipe.workers and not prepared.params["loader"]:
        return "synthetic batches have no loader; give --data or --workers"
    needs = ["", recipe.precision, *(k for k in ("compile", "graphs") if getattr(recipe, k))]
    place, too_many = prepared.device_plans[device], None
    if recipe.processes > place.max_processes:
        what = "processes" if device == "cpu" else "GPUs"
        too_many = f"it needs {recipe.processes} {what}, and this run has {place.max_processes}"
    return next(filter(None, map(place.lacks.get, needs)), too_many)


def add_efficiencies(jobs: Sequence[Job], file: ResultFile) -> None:
    """Adds each distributed row's scaling, against the same variant in one process."""
    rows = {(job.row.baseline_id, job.row.backend): file.rows[job.row.id] for job in jobs}
    for (baseline_id, name), row in rows.items():
        if row.scaling and not row.scaling.efficiency:
            file.add_row(with_efficiency(row, rows[baseline_id, name.rpartition("+")[0]]))


def unbuilt(
    name: str, request: Request, devices: Sequence[str], _: Mapping[str, Variant]
) -> Prepared:
    """Stands in for a model without convolutions, on devices that can run every variant."""
    device_plans = {
        device: DevicePlan(
            recipes=recipes_for(request, device != "cpu", convolutional=False),
            lacks={},
            narrow=None,
            max_processes=MAX_PROCESSES,
        )
        for device in devices
    }
    return Prepared(name=name, device_plans=device_plans, params={"loader": True})


def _remedies(
    bound: Bound, diagnosed: Job, prepared: Prepared, file: ResultFile
) -> Iterator[tuple[str, Row | Job]]:
    """Turns each remedy that the run has not measured into a job, unless it cannot run here."""
    row = diagnosed.row
    for action, trial in remedies.trials(bound, diagnosed, prepared, file):
        if isinstance(trial, Row):
            yield action, trial
        elif not why_unavailable(prepared, trial.recipe, row.device):
            size = trial.batch_size
            yield action, job(prepared, trial.recipe, row.device, size, diagnosed.threads, None)


PLANNER = Planner(
    plan=plan,
    unbuilt=unbuilt,
    varying_params=(*RECIPE, *SPREAD, "parameters"),
    finish=add_efficiencies,
    remedies=_remedies,
)
