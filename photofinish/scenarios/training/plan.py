"""From a model that is prepared for training to its jobs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from photofinish.measure.jobs import Job, planned_row, wrong_size
from photofinish.processes.remote import Call
from photofinish.request import Request
from photofinish.results.schema import RECIPE
from photofinish.scenarios.training import launch
from photofinish.scenarios.training.figures import figures, judge
from photofinish.scenarios.training.recipes import Recipe
from photofinish.scenarios.training.specs import Prepared, RowSpec
from photofinish.storage.cache import digest

SCENARIO = "training"
# A compiler saves activations, but never this much.
MIN_COMPILED_SHARE = 0.4
WATCH_S = 2.5


def plan(
    prepared: Prepared,
    request: Request,
    threads: int,
    sizes: Mapping[str, Sequence[int]],
    request_id: str | None = None,
) -> list[Job]:
    """Device by device and from the smallest batch up, each baseline before its variants."""
    return [
        job(prepared, recipe, device, batch_size, threads, request_id)
        for device, batch_sizes in sizes.items()
        for batch_size in batch_sizes
        for recipe in prepared.places[device].recipes
    ]


def job(
    prepared: Prepared,
    recipe: Recipe,
    device: str,
    batch_size: int,
    threads: int,
    request_id: str | None,
) -> Job:
    baseline, shared = prepared.places[device].recipes[0], {"threads": threads} | prepared.params
    place = (SCENARIO, prepared.name, device, batch_size, baseline.name, shared)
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
        scenario=SCENARIO,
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
        build=Call("photofinish.measure.jobs:Built"),
        workload=Call("photofinish.scenarios.training.workload:open_workload", (spec,)),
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
    needs = ["", recipe.precision, *["compile"] * recipe.compile, *["graphs"] * recipe.graphs]
    place, too_many = prepared.places[device], None
    if recipe.processes > place.max_processes:
        what = "processes" if device == "cpu" else "GPUs"
        too_many = f"it needs {recipe.processes} {what}, and this run has {place.max_processes}"
    return next(filter(None, map(place.lacks.get, needs)), too_many)
