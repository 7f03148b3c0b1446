"""Refuses a plan with too many rows before anything is built."""

import itertools
import math
from collections.abc import Sequence

from photofinish.errors import InputError
from photofinish.request import MAX_ROWS, Request
from photofinish.scenarios.table import SCENARIOS

# So few cases stay under the limit with any variants, whose names take imports to learn.
FEW_CASES = 25


def refuse_too_many(requests: Sequence[Request]) -> None:
    if FEW_CASES < (count := sum(map(_cases, requests))) <= MAX_ROWS:
        from photofinish.runs.dry_run import lines_of

        lines = itertools.chain.from_iterable(map(lines_of, requests))
        count = len(list(itertools.islice(lines, MAX_ROWS + 1)))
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
