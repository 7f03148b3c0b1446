"""The values that a scenario gives to the measuring code, and those that its workers return."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from photofinish.errors import OutOfTime, RowFailure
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
    """Each call's time and the gaps between its marks, round by round.

    `extra` is what the workload's `extra_figures` or `every_request` returned, if it has either.
    """

    calls_ms: list[list[float]]
    gaps_ms: list[list[list[float]]]
    extra: Any = None


@dataclass(frozen=True, kw_only=True)
class Job:
    """A planned row, with all that is needed to measure it.

    A row that is known not to run already has its status and reason.

    `build` returns a `Built`. `workload` is run with the artifact as a further last argument, and
    returns a context manager that yields a `Workload`.

    `judge` takes the row's outputs, the baseline's outputs and the expected outputs. It returns the
    quality and, if the row is wrong, the reason. The expected outputs are the baseline's or, if the
    model was changed on purpose, those of the row `checked_against`. A row that `stands_alone` is
    judged by its own outputs if its baseline has none.

    `figures` adds the scenario's own figures to a row, from its times and those of the baseline
    that took turns with it. `sketch` reduces the outputs to what the row stores of them.

    `eager_spec` describes the eager step that a preflight traces on fake tensors. The row needs at
    least `min_memory_share` of that step's memory, and at 1 it is that very step. A `diagnosed` row
    does the same work as that step. `watch_s` is how long a GPU's state is read.

    A job with `model_bytes`, the size of its model, may be built beside other jobs. A job that
    `scores_once` has an output row for each example, whatever its batch size, so its scoring may
    stop once it is seen to repeat its variant's outputs at another size.

    If its batches differ in size, `requests` says how many different ones a job times. A job that
    `times_every_request` takes its percentiles from a pass after the rounds, if time is left.

    `team` starts a row that has several processes. It returns the worker to time and the workload
    to open there.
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
    model_bytes: int | None = None
    scores_once: bool = False
    requests: int = 0
    times_every_request: bool = False
    team: Callable[[ForkServer, float], tuple[Worker, Call]] | None = None


@dataclass(frozen=True, kw_only=True)
class Built:
    """An artifact, with any `warnings` from building it, or a `fault` that makes it wrong.

    A scenario that stores no artifact has no build time, since it does all its work on loading.
    """

    artifact: Path = Path()
    build_s: float | None = None
    cached: bool | None = None
    size_bytes: int | None = None
    warnings: tuple[str, ...] = ()
    fault: str | None = None


@dataclass(frozen=True, kw_only=True)
class Scored:
    """A workload's outputs for all examples, and what loading and running it showed.

    With `at_batch_size`, they are its variant's outputs at that size, which it was seen to repeat.
    """

    outputs: Outputs
    at_batch_size: int | None = None
    memory: Memory
    load_s: float
    first_call_ms: float
    has_extra_figures: bool
    ran: dict[str, Any]


def planned_row(reason: str | None, **identity: Any) -> Row:
    """Makes a row that is yet to be measured. `reason` says why it cannot run, if that is known."""
    status: Status = "unavailable" if reason else "ok"
    return Row(machine=MACHINE_ID, status=status, reason=reason, **identity)


def failed_row(row: Row, failure: RowFailure) -> Row:
    """Gives a row the failure's status and reason. One that ran out of time is left out."""
    left_out = isinstance(failure, OutOfTime)
    return replace(row, status=failure.status, reason=failure.reason, left_out=left_out)


def wrong_size(fixed: int | None, batch_size: int) -> str | None:
    """Returns why a model with a fixed batch size cannot take this one, if it cannot."""
    return None if fixed in (None, batch_size) else f"the model takes batches of {fixed} only"
