"""The record of the generation scenario: its command and options, and where its steps are."""

import argparse

from photofinish import registry
from photofinish.errors import InputError
from photofinish.options import shared
from photofinish.request import BATCH_SIZES, Request
from photofinish.scenarios.scenario import Planner, Preparation, Prepared, Scenario

FOR_A_FORWARD_PASS = (*shared.FORWARD_PASS, *shared.LABELS, *shared.INPUTS, *shared.CLASSIFIER)


def _check_options(args: argparse.Namespace) -> None:
    if args.prune_method:
        raise InputError("a language model is not pruned; leave out --prune and --prune-method")
    shared.check_candidates(args)


def check_prompt_options(request: Request) -> None:
    if request.prompts and request.prompt_tokens:
        raise InputError("--prompts keep their own lengths; leave out --prompt-tokens")
    if request.prompts and request.phase == "decode":
        raise InputError("decode alone repeats one batch; leave out --phase or --prompts")


def _prepare(preparation: Preparation) -> Prepared:
    from photofinish.scenarios.generation.prepare import prepare

    return prepare(preparation)


def _planner() -> Planner:
    from photofinish.scenarios.generation.plan import PLANNER

    return PLANNER


def _preload() -> object:
    from photofinish.scenarios.generation import prepare, prompted

    return prepare, prompted


SCENARIO = Scenario(
    name="generation",
    command="generate",
    about="measure language models' prefill and decode",
    options={
        "what is generated": (
            *(shared.batch_sizes(BATCH_SIZES), *shared.GENERATION),
            *(shared.CANDIDATE, shared.FORCE),
        ),
        "the model": shared.MODEL,
        "the text": (*shared.DATA, shared.EXAMPLES, shared.CALIBRATION_DATA),
        "limits on quality": shared.LIMITS,
        "timing": (*shared.TIMING, *shared.MACHINE),
    },
    prepare=_prepare,
    planner=_planner,
    preload=_preload,
    planned_variants=lambda prepared: prepared.planned_variants,
    refused_options=(*FOR_A_FORWARD_PASS, shared.F1_LIMIT),
    check_options=_check_options,
    check_variants=lambda request, known: registry.select_variants(request.backends or (), known),
    swept=("batch_sizes", "prompt_tokens", "new_tokens"),
)
