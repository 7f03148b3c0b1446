"""The options that say how long to measure, and what else to record."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

MIN_ROUNDS = 4
# An interval takes two rounds, so a time budget never cuts a row below that.
MIN_ROUNDS_IN_BUDGET = 2
# Starting Python and printing the answer are part of a time budget too.
RESERVED_S, MAX_RESERVED_SHARE = 1.0, 0.1


@dataclass(frozen=True, kw_only=True)
class MeasureOptions:
    """How long to measure, and what else to record.

    A group takes as many rounds as fit in `row_budget_ms` for each of its rows, but at least
    `min_rounds`. `warmup` and `iterations` fix a row's numbers of calls. `final_pairs` fixes the
    size of a final, which otherwise stops as soon as it is settled. `thorough` spends as much on
    every row as on a possible winner. `deadline` is the monotonic time at which a time budget ends.

    `conditions` adds the yardstick to a CPU's rows, and the energy and state to a GPU's: to all of
    them with `details`, and otherwise to those that lead or are diagnosed. `profile` is a folder
    for traces. With `preflight`, rows are estimated first, and those that cannot fit are skipped
    unless `force` is set. With `advice`, the remedies for a baseline's bottleneck are tried.
    `typed_limits` names the limits that the user gave.
    """

    min_rounds: int | None = None
    row_budget_ms: float = 600.0
    warmup: int | None = None
    iterations: int | None = None
    final_pairs: int | None = None
    thorough: bool = False
    timeout_s: float = 600.0
    deadline: float = math.inf
    conditions: bool = True
    details: bool = False
    profile: Path | None = None
    preflight: bool = True
    force: bool = False
    advice: bool = True
    typed_limits: tuple[str, ...] = ()

    @property
    def left_s(self) -> float:
        return self.deadline - time.monotonic()

    def with_share_of_time(self, share: float) -> "MeasureOptions":
        """Returns options whose deadline comes after this share of the time that is left."""
        return replace(self, deadline=time.monotonic() + share * self.left_s)


THOROUGH = MeasureOptions(min_rounds=5, row_budget_ms=3000.0, final_pairs=5, thorough=True)


def deadline_after(time_budget_s: float | None) -> float:
    """Returns the time at which measuring must stop, for a budget that starts now."""
    if time_budget_s is None:
        return math.inf
    return time.monotonic() + time_budget_s - min(RESERVED_S, MAX_RESERVED_SHARE * time_budget_s)
