"""Defines the capacity scenario and its options, on top of the scenario of `photofinish run`."""

import argparse
from dataclasses import replace
from pathlib import Path

from photofinish.errors import InputError
from photofinish.measure.options import MeasureOptions
from photofinish.options import shared, values
from photofinish.options.option import option, switch
from photofinish.request import MAX_BATCH_SIZE
from photofinish.results.schema import Row
from photofinish.scenarios.capacity.candidates import is_worth_measuring
from photofinish.scenarios.capacity.settings import TRIAL_S, Goal
from photofinish.scenarios.scenario import (
    FirstStage,
    Preparation,
    Prepared,
    Scenario,
    SecondStage,
)

MAX_INSTANCES = 256
# The first stage only has to show which variants are sound and which are slow.
FIRST_ROW_BUDGET_MS = 100.0
OWN_OPTIONS = (
    option(
        "--max-p99-ms",
        "the time within which 99%% of the requests must be answered (required)",
        type=values.real(0.001, 1e6),
        metavar="X",
    ),
    option(
        "--instances",
        "the numbers of instances to try (default: doubled while that adds capacity)",
        type=values.wholes(1, MAX_INSTANCES),
        metavar="N,N",
    ),
    shared.RATE,
    shared.PRICE,
    switch("--model-only", "leave pre- and post-processing out of the latency"),
    option(
        "--trial-seconds",
        f"the length of a trial, which has at least 500 requests (default: {TRIAL_S:g})",
        type=values.real(0.01, 3600),
        metavar="SECONDS",
    ),
)
BATCH_SIZES = option(
    "--batch-sizes",
    "the largest batches to try, beside no batching (default: 4,16,64)",
    type=lambda text: (1, *values.wholes(1, MAX_BATCH_SIZE)(text)),
    default=(1, 4, 16, 64),
    metavar="N,N",
)
# Requests arrive one by one on the host, so they cannot be sorted and copies always count.
WITHOUT_MEANING = {"--sort-by-length", "--include-transfers"}
WITHOUT_MEANING |= {each.flags[0] for each in shared.GENERATION}


def built_on(first: Scenario) -> Scenario:
    """Returns the scenario, which prepares and plans a model as the `first` scenario does."""

    def check_options(args: argparse.Namespace) -> None:
        if args.max_p99_ms is None:
            raise InputError("capacity depends on a latency limit; add one, as in --max-p99-ms 100")
        if vars(args).get("ray"):
            raise InputError("capacity is measured on one machine; leave out --ray")
        first.check_options(args)

    def prepare(preparation: Preparation) -> Prepared:
        from photofinish.loading.builder import language_model

        if language_model(preparation.name, preparation.request):
            raise InputError(
                f"{preparation.name} generates text, and capacity is for models that answer in "
                "one call; use `photofinish generate`, or add --outputs values for one forward pass"
            )
        return first.prepare(replace(preparation, for_export=True, keeps_requests=True))

    options = {
        title: [
            BATCH_SIZES if each.flags == BATCH_SIZES.flags else each
            for each in section
            if each.flags[0] not in WITHOUT_MEANING
        ]
        for title, section in first.options.items()
    }
    return replace(
        first,
        name="capacity",
        command="capacity",
        about="find the most requests a second within a p99 limit, and the settings for it",
        options=options,
        own_options=OWN_OPTIONS,
        check_options=check_options,
        prepare=prepare,
        for_language_models=None,
        second_stage=SecondStage(
            case_of=lambda request: f"a p99 of {Goal.of(request).max_p99_ms:g} ms",
            first_options=_first_options,
            is_worth_measuring=is_worth_measuring,
            measure=_measure,
            add_to_export=_add_to_export,
        ),
    )


def _first_options(options: MeasureOptions) -> MeasureOptions:
    """Gives the first stage half of a time budget, and no finals, since the trials decide."""
    options = replace(options.with_share_of_time(1 / 2), advice=False, preflight=False)
    if options.thorough:
        return options
    return replace(options, row_budget_ms=FIRST_ROW_BUDGET_MS, final_pairs=options.final_pairs or 0)


def _measure(first: FirstStage) -> None:
    from photofinish.scenarios.capacity.search import measure

    measure(first)


def _add_to_export(row: Row, draft: Path) -> None:
    from photofinish.scenarios.capacity.application import add_application

    add_application(row, draft)
