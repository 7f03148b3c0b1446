"""The record of the training scenario: its command and options, and where its steps are."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from photofinish.errors import InputError
from photofinish.options import shared, values
from photofinish.options.option import Option, option
from photofinish.processes import torchrun
from photofinish.processes.remote import Call
from photofinish.request import MAX_PROCESSES, MAX_WORKERS, STRATEGIES
from photofinish.scenarios.scenario import Planner, Preparation, Prepared, Scenario
from photofinish.scenarios.training import recipes

BATCH_SIZES = (8, 32)


def step_options(several: bool) -> tuple[Option, ...]:
    """Gives the options that describe a step. `estimate` takes `several` values for each."""

    def swept(
        flags: str, help: str, kind: Callable[[str], tuple[Any, ...]], metavar: str, **more: Any
    ) -> Option:
        if several:
            return option(flags, help, type=kind, metavar=f"{metavar},{metavar}", **more)
        return option(flags, help, type=values.single(kind), metavar=metavar, **more)

    return (
        swept("--seq-len", "tokens in an example (default: 128)", shared.TOKEN_COUNTS, "N"),
        swept("--image-size", "the side of an image", values.wholes(1, 16384), "N"),
        swept(
            "--optimizer --optimizers",
            "a name from torch.optim, or file.py:function (default: adamw)",
            values.listed,
            "NAME",
            dest="optimizers",
        ),
        option("--loss", "cross-entropy, mse or file.py:function", metavar="NAME"),
        option("--learning-rate", "default: 0.0001", type=values.real(0, 1e9), metavar="X"),
        _on_or_off("--checkpointing", "checkpoint the activations"),
        _on_or_off("--fused", "use the fused optimizer"),
        _on_or_off("--channels-last", "use channels-last convolutions"),
    )


def strategy_option(default: str) -> Option:
    about = f"{' or '.join(STRATEGIES)} (default: {default})"
    kind = values.among(STRATEGIES)
    return option("--strategy", about, dest="strategies", type=kind, metavar="A,B")


def _on_or_off(flag: str, help: str) -> Option:
    return option(flag, help, type=values.positions, nargs="?", const=(True,), metavar="off,on")


def _check_options(args: argparse.Namespace) -> None:
    if args.strategies and not (args.processes or torchrun.world_size()):
        raise InputError("--strategy needs the numbers of processes; add --processes 1,2")


def _prepare(preparation: Preparation) -> Prepared:
    from photofinish.scenarios.training.prepare import prepare

    return prepare(preparation)


def _planner() -> Planner:
    from photofinish.scenarios.training.plan import PLANNER

    return PLANNER


def _preload() -> object:
    from photofinish.scenarios.training import distributed, prepare
    from photofinish.system import compiler

    # Even a run without --compile may try it as a remedy.
    compiler.preload()
    return distributed, prepare


def _follow_order(order: dict[str, Any], rank: int, prepared: Any) -> Call[None]:
    from photofinish.scenarios.training.launch import follow_order

    return follow_order(order, rank, prepared)


def _hand_over(objects: dict[str, Any], data: Any, labels: Any, folder: Path) -> None:
    from photofinish.scenarios.training.live_objects import Given, hand_over

    hand_over(Given(**objects), data, labels, folder)


VARIANTS = (
    option(
        "--precisions",
        "fp32 and tf32, or fp16 and bf16 under autocast",
        type=values.among([*recipes.PRECISIONS, "mixed", *recipes.PURE]),
        metavar="A,B",
    ),
    _on_or_off("--compile", "use torch.compile"),
    option(
        "--workers", "the DataLoader's workers", type=values.wholes(0, MAX_WORKERS), metavar="N,N"
    ),
    option(
        "--processes",
        "processes that train together, each on its own batch",
        type=values.wholes(1, MAX_PROCESSES),
        metavar="N,N",
    ),
    strategy_option("ddp"),
    option("--no-advice", "diagnose, but try no remedy", dest="advice", action="store_false"),
)
EPOCH_SAMPLES = option(
    "--epoch-samples",
    "samples in an epoch (default: as many as the data has)",
    type=values.whole(1, 10**12),
    metavar="N",
)
SCENARIO = Scenario(
    name="training",
    command="train",
    about="measure a training step, and say what holds it back",
    options={
        "the step": (shared.batch_sizes(BATCH_SIZES), *step_options(several=False)),
        "its variants": (*VARIANTS, shared.FORCE),
        "the model": (*shared.MODEL, *shared.INPUTS, *shared.CLASSIFIER),
        "the data": (*shared.DATA, shared.EXAMPLES, *shared.LABELS, EPOCH_SAMPLES),
        "timing": (*shared.TIMING, *shared.MACHINE),
    },
    prepare=_prepare,
    planner=_planner,
    preload=_preload,
    check_options=_check_options,
    check_variants=lambda request, _: recipes.named(request.backends or ()),
    swept=("batch_sizes", "precisions", *recipes.SWEPT, "processes", "strategies"),
    batch_sizes=BATCH_SIZES,
    # Batch norm cannot train on one example.
    min_batch_size=2,
    searches_until_gpu_is_full=True,
    max_processes=recipes.max_processes,
    follow_order=_follow_order,
    hand_over=_hand_over,
)
