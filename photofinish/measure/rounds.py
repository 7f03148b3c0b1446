"""Workers that take turns in short rounds, so that the machine's drift falls on all alike."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from photofinish.measure import stats
from photofinish.measure.clock import LONG_CALL_MS
from photofinish.measure.jobs import Built, Job
from photofinish.processes.worker import Call, ForkServer, Worker
from photofinish.results import Final

TURN_MS = 100.0
YARDSTICK_TURN_MS = 20.0
AFTER_SWITCH_MS = 20.0
MOST_CALLS_PER_TURN = 100
MOST_ROUNDS = 20
PAIR_BUDGET_MS = 1500.0


@dataclass(frozen=True)
class Runner:
    """A worker that is warm and suspended."""

    worker: Worker
    call_ms: float
    turn_ms: float = TURN_MS

    @property
    def dropped(self) -> int:
        return math.ceil(AFTER_SWITCH_MS / self.call_ms) if self.call_ms < LONG_CALL_MS else 0

    @property
    def calls(self) -> int:
        return min(math.ceil(self.turn_ms / self.call_ms), MOST_CALLS_PER_TURN)


def load(server: ForkServer, job: Job, built: Built, timeout_s: float) -> Worker:
    team = job.team and job.team(server, timeout_s)
    worker, workload = team or (server.spawn(timeout_s), job.workload)
    arguments = (workload, built.artifact, job.row.device, job.threads)
    worker.keep(Call("photofinish.measure.station:Station", arguments))
    return worker


def warm(worker: Worker, calls: int | None = None) -> Runner:
    with worker.awake():
        return Runner(worker, worker.ask("warm_up", calls))


def start_yardstick(server: ForkServer, threads: int) -> Runner:
    worker = server.spawn()
    arguments = (Call("photofinish.measure.yardstick:open_workload"), Path(), "cpu", threads)
    worker.keep(Call("photofinish.measure.station:Station", arguments))
    return replace(warm(worker), turn_ms=YARDSTICK_TURN_MS)


def take_turns(
    runners: Sequence[Runner],
    least_rounds: int,
    budget_ms: float = 0,
    between: Runner | None = None,
    iterations: int | None = None,
) -> list[list[list[float]]]:
    """Each runner's rounds of samples, in the order AB, BA, AB, ...; then those of `between`.

    The count is fixed beforehand: stopping when an interval looks good would make it too narrow.
    With `iterations`, the last runner's rounds hold exactly so many calls in all.
    """
    round_ms = sum((each.dropped + each.calls) * each.call_ms for each in runners)
    rounds = max(least_rounds, 2, min(int(budget_ms / round_ms), MOST_ROUNDS))
    rounds += rounds % len(runners)
    rounds = min(iterations, max(rounds, MOST_ROUNDS)) if iterations else rounds
    turns: list[tuple[Runner, list[list[float]]]] = [(each, []) for each in runners]
    extra: list[tuple[Runner, list[list[float]]]] = [(between, [])] if between else []
    order = list(turns)
    for index in range(rounds):
        for runner, own in order + extra:
            share = len(range(index, iterations or 0, rounds)) if runner is runners[-1] else 0
            with runner.worker.awake():
                own.append(runner.worker.ask("timing", runner.dropped, share or runner.calls))
        order.reverse()
    return [own for _, own in turns + extra]


def run_final(server: ForkServer, first: Job, second: Job, pairs: int, timeout_s: float) -> Final:
    """Each pair of fresh workers gives one ratio, and the interval is over the pairs."""
    entrants = [(job, server.call(job.build, timeout_s)) for job in (first, second)]
    pair_ratios = []
    for pair in range(pairs):
        direction = -1 if pair % 2 else 1
        with contextlib.ExitStack() as stack:
            runners = [
                warm(stack.enter_context(load(server, job, built, timeout_s)))
                for job, built in entrants[::direction]
            ]
            of_first, of_second = take_turns(runners, 2, PAIR_BUDGET_MS)[::direction]
        of_first, of_second = first.row.shared_out(of_first), second.row.shared_out(of_second)
        pair_ratios.append(stats.paired_speedup(of_second, of_first).value)
    return stats.decide_final(first.row.id, second.row.id, pair_ratios)
