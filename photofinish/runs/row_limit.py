"""Refuses a plan with too many rows before anything is built."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from photofinish.errors import InputError
from photofinish.request import MAX_ROWS, Request
from photofinish.scenarios.table import SCENARIOS

if TYPE_CHECKING:
    from photofinish.runs.dry_run import Line

# So few cases stay under the limit with any variants, whose names take imports to learn.
FEW_CASES = 25


def refuse_too_many(requests: Sequence[Request]) -> None:
    if sum(map(_cases, requests)) > FEW_CASES:
        planned_lines(requests)


def planned_lines(requests: Sequence[Request]) -> list[list["Line"]]:
    """Lists each request's rows, and stops with an error as soon as there are too many."""
    from photofinish.runs.dry_run import lines_of

    _refuse(sum(map(_cases, requests)))
    found, count = [], 0
    for request in requests:
        found.append(list(itertools.islice(lines_of(request), MAX_ROWS + 1 - count)))
        _refuse(count := count + len(found[-1]))
    return found


def _refuse(count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(
            f"that makes over {MAX_ROWS:,} rows, the most for one run; "
            "sweep less, or split it into several runs"
        )


def _cases(request: Request) -> int:
    """Multiplies the values that a request sweeps, also those for any language model in it."""
    scenario = SCENARIOS[request.scenario]
    fields = {*scenario.swept, *SCENARIOS[scenario.for_language_models or scenario.name].swept}
    swept = (getattr(request, name) for name in ("models", "devices", *fields))
    return math.prod(len(set(each)) for each in swept if isinstance(each, tuple))
