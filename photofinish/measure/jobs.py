"""What a scenario hands to the measuring code, and what comes back from its workers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from photofinish.measure.outputs import OnDisk
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer, Worker
from photofinish.results.schema import Memory, Quality, Row, Sketch, Status
from photofinish.results.writer import MACHINE_ID

Outputs = list[OnDisk]
# No runtime or precision is taken to need less than this share of the baseline's memory.
MIN_MEMORY_SHARE = 0.1


@dataclass(frozen=True)
class Timed:
    """Round by round, each call's time and the gaps between its marks; then any survey."""

    calls_ms: list[list[float]]
    gaps_ms: list[list[list[float]]]
    survey: Any = None


@dataclass(frozen=True, kw_only=True)
class Job:
    """A planned row. One that is known not to run has its status and reason already.

    `build` gives a `Built`. `workload`, with the artifact as a last argument, gives a context
    manager of a `Workload`. `judge` takes the row's outputs, the baseline's and those that it
    should have, and gives the quality and why the row is wrong, if it is. A row should have the
    baseline's outputs, or, if its model was changed on purpose, those of `checked_against`.
    `figures` adds the scenario's own to a row, from its times and any of the baseline's beside it.
    `sketch` folds the outputs into what the row stores of them.
    A row that `stands_alone` is judged by its own outputs where its baseline has none.

    `eager_spec` describes the eager step that a preflight traces on fake tensors. The row
    takes at least `min_memory_share` of that step's memory; at 1 it is that step. A row that is
    `diagnosed` does that step's work. `watch_s` is how long a GPU's state is read.
    `team` starts a row of several processes, and gives its worker and the workload to open there.
    """

    row: Row
    threads: int
    build: Call
    workload: Call
    judge: Callable[[Outputs, Outputs, Outputs], tuple[Quality, str | None]]
    checked_against: str | None = None
    figures: Callable[[Row, Timed, Timed | None], Row] | None = None
    sketch: Callable[[Outputs], list[Sketch]] | None = None
    stands_alone: bool = False
    eager_spec: Any = None
    min_memory_share: float = 1
    diagnosed: bool = False
    watch_s: float = 1.0
    team: Callable[[ForkServer, float], tuple[Worker, Call]] | None = None


@dataclass(frozen=True, kw_only=True)
class Built:
    """An artifact, with what building it has shown: `warnings`, or a `fault` that makes it wrong.

    Where a scenario stores no artifact, there is no time to tell: all is done on loading.
    """

    artifact: Path = Path()
    build_s: float | None = None
    cached: bool | None = None
    warnings: tuple[str, ...] = ()
    fault: str | None = None


@dataclass(frozen=True, kw_only=True)
class Scored:
    outputs: Outputs
    memory: Memory
    load_s: float
    first_call_ms: float
    ran: dict[str, Any]


def planned_row(reason: str | None, **identity: Any) -> Row:
    """`reason` says why it cannot run, if that is known already."""
    status: Status = "unavailable" if reason else "ok"
    return Row(machine=MACHINE_ID, status=status, reason=reason, **identity)


def wrong_size(fixed: int | None, batch_size: int) -> str | None:
    return None if fixed in (None, batch_size) else f"the model takes batches of {fixed} only"
