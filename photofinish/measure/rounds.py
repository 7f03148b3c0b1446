"""Times workers in short alternating turns, so that the machine's drift affects all alike."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from photofinish.measure.calls import load_workload, load_yardstick, runner_in
from photofinish.measure.clock import LONG_CALL_MS
from photofinish.measure.jobs import Built, Job
from photofinish.processes.worker import ForkServer, Worker

TURN_MS = 100.0
YARDSTICK_TURN_MS, YARDSTICK_AFTER_SWITCH_MS = 10.0, 5.0
AFTER_SWITCH_MS = 20.0
MAX_CALLS_PER_TURN = 100
MAX_ROUNDS = 20
# A round is started only if it could take this many times the last one's time, and still fit.
DEADLINE_MARGIN = 2


@dataclass(frozen=True)
class Runner:
    """A worker that is warmed up and suspended, with the time of its call and of its turn.

    `requests` counts its timed batches, if they differ in size.
    """

    worker: Worker
    call_ms: float
    turn_ms: float = TURN_MS
    after_switch_ms: float = AFTER_SWITCH_MS
    long_call_ms: float = LONG_CALL_MS
    max_calls: int = MAX_CALLS_PER_TURN
    requests: int = 0

    @property
    def dropped(self) -> int:
        """The number of calls that are not counted after a switch between workers."""
        is_long = self.call_ms >= self.long_call_ms
        return 0 if is_long else math.ceil(self.after_switch_ms / self.call_ms)

    @property
    def calls(self) -> int:
        """The number of timed calls in one turn."""
        return min(math.ceil(self.turn_ms / self.call_ms), self.max_calls)

    @property
    def turn_with_switch_ms(self) -> float:
        return (self.dropped + self.calls) * self.call_ms


def load(server: ForkServer, job: Job, built: Built, timeout_s: float) -> Worker:
    """Starts a worker and opens the job's workload in it."""
    team = job.team and job.team(server, timeout_s)
    worker, workload = team or (server.spawn(timeout_s), job.workload)
    worker.keep(load_workload(workload, built.artifact, job.row.device, job.threads))
    return worker


def warm(worker: Worker, calls: int | None = None, requests: int = 0) -> Runner:
    """Warms a worker up, and suspends it."""
    with worker.awake():
        return Runner(worker, runner_in(worker).warm_up(calls), requests=requests)


def with_equal_turns(runners: Sequence[Runner]) -> list[Runner]:
    """Gives runners whose batches differ in size the same number of calls in a turn.

    Each round then times the same requests on every side.
    """
    if not any(each.requests for each in runners):
        return list(runners)
    mean_ms = sum(each.call_ms for each in runners) / len(runners)
    calls = math.ceil(max(each.turn_ms for each in runners) / mean_ms)
    calls = min(calls, *(each.max_calls for each in runners))
    return [replace(each, turn_ms=calls * each.call_ms, max_calls=calls) for each in runners]


def start_yardstick(server: ForkServer, threads: int) -> Runner:
    worker = server.spawn()
    worker.keep(load_yardstick(threads))
    return replace(
        warm(worker), turn_ms=YARDSTICK_TURN_MS, after_switch_ms=YARDSTICK_AFTER_SWITCH_MS
    )


def take_turns(
    runners: Sequence[Runner],
    min_rounds: int,
    budget_ms: float = 0,
    between: Runner | None = None,
    iterations: int | None = None,
    max_rounds: int = MAX_ROUNDS,
    same_core: bool = False,
    deadline: float = math.inf,
    required_rounds: int = 2,
) -> list[list[list[float]]]:
    """Returns each runner's rounds of samples, followed by those of `between`.

    The runners take turns in the order ABC, CBA, ABC and so on. The number of rounds never depends
    on their outcome, since stopping when an interval looks good would make it too narrow. After
    `required_rounds`, they stop early if another would pass the `deadline`. With `iterations`, each
    runner makes exactly that many timed calls. With `same_core`, each turn starts on the core where
    the last one ended, since two cores can differ steadily in speed.
    """
    runners = with_equal_turns(runners)
    round_ms = sum(each.turn_with_switch_ms for each in runners)
    rounds = max(min_rounds, 2, min(int(budget_ms / round_ms), max_rounds))
    rounds = even(rounds) if len(runners) > 1 else rounds
    rounds = min(iterations, max(rounds, max_rounds)) if iterations else rounds
    turns: list[tuple[Runner, list[list[float]]]] = [(each, []) for each in runners]
    extra: list[tuple[Runner, list[list[float]]]] = [(between, [])] if between else []
    order, core = list(turns), None
    for index in range(rounds):
        started = time.monotonic()
        for runner, own in order + extra:
            share = 0 if runner is between else len(range(index, iterations or 0, rounds))
            arguments: list[Any] = [runner.dropped, share or runner.calls]
            if same_core or runner.requests:
                arguments += [core, sum(map(len, own))]
            with runner.worker.awake():
                own.append(runner_in(runner.worker).timing(*arguments))
            core = runner.worker.core() if same_core else None
        order.reverse()
        next_ends = time.monotonic() + DEADLINE_MARGIN * (time.monotonic() - started)
        if next_ends > deadline and index + 1 >= required_rounds and not iterations:
            break
    return [own for _, own in turns + extra]


def even(rounds: int) -> int:
    return rounds + rounds % 2
