"""What a scenario hands to the measuring code, and what comes back from its workers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from photofinish.measure.outputs import OnDisk
from photofinish.processes.worker import Call
from photofinish.results import Memory, Quality, Row

Outputs = list[OnDisk]


@dataclass(frozen=True)
class Timed:
    """Round by round, each call's time and the gaps between the marks that it set."""

    calls_ms: list[list[float]]
    gaps_ms: list[list[list[float]]]


@dataclass(frozen=True, kw_only=True)
class Job:
    """A planned row. One that is known not to run has its status and reason already.

    `build` gives a `Built`. `workload`, with the artifact as a last argument, gives a context
    manager of a `Workload`. `judge` takes the row's outputs, the baseline's and those that it
    should have, and gives the quality and why the row is wrong, if it is. A row should have the
    baseline's outputs, or, if its model was changed on purpose, those of `checked_against`.
    `figures` adds the scenario's own to a row, from its times and any of the baseline's beside it.
    """

    row: Row
    threads: int
    build: Call
    workload: Call
    judge: Callable[[Outputs, Outputs, Outputs], tuple[Quality, str | None]]
    checked_against: str | None = None
    figures: Callable[[Row, Timed, Timed | None], Row] | None = None


@dataclass(frozen=True, kw_only=True)
class Built:
    """Where a scenario stores no artifact, there is no time to tell: all is done on loading."""

    artifact: Path = Path()
    build_s: float | None = None
    cached: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Scored:
    outputs: Outputs
    memory: Memory
    load_s: float
    first_call_ms: float
    ran: dict[str, Any]
