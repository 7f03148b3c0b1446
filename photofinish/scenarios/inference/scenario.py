"""The record of the inference scenario: its command and options, and where its steps are."""

import argparse
from typing import Any

from photofinish import registry
from photofinish.errors import InputError
from photofinish.options import shared, values
from photofinish.options.option import option, switch
from photofinish.request import BATCH_SIZES
from photofinish.scenarios.scenario import Planner, Preparation, Prepared, Scenario

METRIC = option(
    "--metric",
    "the metric that decides soundness, or your own function (default: the task's usual one)",
    metavar="NAME|FILE.py:FUNCTION",
)
IMAGE_SIZE = option(
    "--image-size",
    "the side of an image; for a detector, its shortest edge",
    type=lambda text: (values.whole(1, 16384)(text),),
    metavar="N",
)
SORT = switch("--sort-by-length", "put examples of like lengths into a batch, for throughput")


def _check_options(args: argparse.Namespace) -> None:
    if args.prune_method and args.prune is None:
        raise InputError("--prune-method needs the share of weights to take out: --prune 0.2")
    shared.check_candidates(args)


def _prepare(preparation: Preparation) -> Prepared:
    from photofinish.scenarios.inference.prepare import prepare

    return prepare(preparation)


def _planner() -> Planner:
    from photofinish.scenarios.inference.plan import PLANNER

    return PLANNER


def _preload() -> object:
    from photofinish.scenarios.inference import prepare, workload

    return prepare, workload


def _check_live_module(module: Any, prepared: Any) -> None:
    from photofinish.scenarios.inference.reference import check_live_module

    check_live_module(module, prepared)


SCENARIO = Scenario(
    name="inference",
    command="run",
    about="measure models on several backends and batch sizes",
    options={
        "the model": (*shared.MODEL, *shared.INPUTS, IMAGE_SIZE, shared.STEPS, *shared.CLASSIFIER),
        "the data": (*shared.DATA, shared.EXAMPLES, *shared.LABELS, shared.CALIBRATION_DATA),
        "what is measured": (
            *(shared.batch_sizes(BATCH_SIZES), shared.CANDIDATE, SORT),
            *(*shared.FORWARD_PASS, shared.FORCE),
        ),
        "limits on quality": (METRIC, shared.F1_LIMIT, *shared.LIMITS),
        "timing": (*shared.TIMING, *shared.MACHINE),
        "language models": shared.GENERATION,
    },
    prepare=_prepare,
    planner=_planner,
    preload=_preload,
    planned_variants=lambda prepared: prepared.planned_variants,
    check_options=_check_options,
    check_variants=lambda request, known: registry.select_variants(request.backends or (), known),
    for_language_models="generation",
    check_live_module=_check_live_module,
)
