"""Suggests remedies for each thing that can hold a training step back."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from photofinish.measure.diagnosis import HELPED_BY_A_LARGER_BATCH, LARGER, best_larger
from photofinish.measure.jobs import Job
from photofinish.request import MAX_BATCH_SIZE
from photofinish.results.schema import Bound, Row
from photofinish.results.writer import ResultFile
from photofinish.scenarios.training.recipes import Recipe
from photofinish.scenarios.training.specs import Prepared

MAX_WORKERS_TRIED = 8
GROWTH = 8


class Trial(NamedTuple):
    recipe: Recipe
    batch_size: int


def trials(
    bound: Bound, job: Job, prepared: Prepared, file: ResultFile
) -> Iterator[tuple[str, Row | Trial]]:
    """Yields each remedy in words, with a row that shows its effect or with a step to try."""
    row, threads = job.row, job.threads
    larger = best_larger(row, file.rows.values())
    if bound == "communication" and larger:
        yield LARGER, larger
    if not row.is_baseline:
        return
    for action, recipe in _remedies(bound, prepared, row.device, threads):
        yield action, Trial(recipe, row.batch_size)
    if bound in HELPED_BY_A_LARGER_BATCH and not prepared.fixed_batch_size:
        size = larger.batch_size if larger else min(GROWTH * row.batch_size, MAX_BATCH_SIZE)
        recipe = prepared.device_plans[row.device].recipes[0]
        yield LARGER, Trial(recipe, size)


def _remedies(
    bound: str, prepared: Prepared, device: str, cores: int
) -> Iterator[tuple[str, Recipe]]:
    device_plan = prepared.device_plans[device]
    now = device_plan.recipes[0]
    if bound == "input":
        workers = max(2 * now.workers, min(cores, MAX_WORKERS_TRIED), 2)
        yield f"give the DataLoader {workers} workers", replace(now, workers=workers)
    if bound in ("launch", "optimizer"):
        yield "use the fused optimizer", replace(now, fused=True)
    if bound == "launch":
        action = 'compile with mode="reduce-overhead", which replays CUDA graphs'
        yield action, replace(now, compile=True, graphs=True)
    if bound == "compute":
        yield "allow TF32 in matrix products", replace(now, precision="tf32")
    if bound == "compute" and prepared.convolutional and not device_plan.narrow:
        yield "use channels-last convolutions", replace(now, channels_last=True)
    if bound == "bandwidth":
        yield "compile, which fuses element-wise operators", replace(now, compile=True)
    if bound == "capacity":
        yield "checkpoint the activations", replace(now, checkpointing=True)
    if bound in ("compute", "bandwidth", "capacity") and device_plan.narrow:
        layout = ", with channels-last convolutions" if prepared.convolutional else ""
        yield (
            f"train under {device_plan.narrow.upper()} autocast{layout}",
            replace(now, precision=device_plan.narrow, channels_last=prepared.convolutional),
        )
