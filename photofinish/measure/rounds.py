"""Times workers in short alternating turns, so that the machine's drift affects all alike."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from photofinish.measure.calls import load_workload, load_yardstick, runner_in
from photofinish.measure.clock import LONG_CALL_MS
from photofinish.measure.jobs import Built, Job
from photofinish.processes.worker import ForkServer, Worker
from photofinish.results import stats
from photofinish.results.schema import Final

TURN_MS = 100.0
YARDSTICK_TURN_MS = 20.0
AFTER_SWITCH_MS = 20.0
MAX_CALLS_PER_TURN = 100
MAX_ROUNDS = 20
PAIR_BUDGET_MS = 1000.0
# A shared CPU changes speed within tens of milliseconds, which only such short turns cancel.
FINAL_TURN_MS, FINAL_AFTER_SWITCH_MS, MAX_FINAL_ROUNDS = 5.0, 2.0, 100


@dataclass(frozen=True)
class Runner:
    """A worker that is warmed up and suspended, with the time of its call and of its turn."""

    worker: Worker
    call_ms: float
    turn_ms: float = TURN_MS
    after_switch_ms: float = AFTER_SWITCH_MS

    @property
    def dropped(self) -> int:
        """The number of calls that are not counted after a switch between workers."""
        return math.ceil(self.after_switch_ms / self.call_ms) if self.call_ms < LONG_CALL_MS else 0

    @property
    def calls(self) -> int:
        """The number of timed calls in one turn."""
        return min(math.ceil(self.turn_ms / self.call_ms), MAX_CALLS_PER_TURN)


def load(server: ForkServer, job: Job, built: Built, timeout_s: float) -> Worker:
    """Starts a worker and opens the job's workload in it."""
    team = job.team and job.team(server, timeout_s)
    worker, workload = team or (server.spawn(timeout_s), job.workload)
    worker.keep(load_workload(workload, built.artifact, job.row.device, job.threads))
    return worker


def warm(worker: Worker, calls: int | None = None) -> Runner:
    """Warms a worker up, and suspends it."""
    with worker.awake():
        return Runner(worker, runner_in(worker).warm_up(calls))


def start_yardstick(server: ForkServer, threads: int) -> Runner:
    worker = server.spawn()
    worker.keep(load_yardstick(threads))
    return replace(warm(worker), turn_ms=YARDSTICK_TURN_MS)


def take_turns(
    runners: Sequence[Runner],
    min_rounds: int,
    budget_ms: float = 0,
    between: Runner | None = None,
    iterations: int | None = None,
    max_rounds: int = MAX_ROUNDS,
    same_core: bool = False,
) -> list[list[list[float]]]:
    """Returns each runner's rounds of samples, followed by those of `between`.

    The runners take turns in the order AB, BA, AB and so on. The number of rounds is fixed
    beforehand, since stopping when an interval looks good would make it too narrow. With
    `iterations`, the last runner makes exactly that many timed calls. With `same_core`, each turn
    starts on the core where the last one ended, since two cores can differ steadily in speed.
    """
    round_ms = sum((each.dropped + each.calls) * each.call_ms for each in runners)
    rounds = max(min_rounds, 2, min(int(budget_ms / round_ms), max_rounds))
    rounds += rounds % len(runners)
    rounds = min(iterations, max(rounds, MAX_ROUNDS)) if iterations else rounds
    turns: list[tuple[Runner, list[list[float]]]] = [(each, []) for each in runners]
    extra: list[tuple[Runner, list[list[float]]]] = [(between, [])] if between else []
    order, core = list(turns), None
    for index in range(rounds):
        for runner, own in order + extra:
            share = len(range(index, iterations or 0, rounds)) if runner is runners[-1] else 0
            counts, remote = (runner.dropped, share or runner.calls), runner_in(runner.worker)
            with runner.worker.awake():
                own.append(remote.timing(*counts, core) if same_core else remote.timing(*counts))
            core = runner.worker.core() if same_core else None
        order.reverse()
    return [own for _, own in turns + extra]


def run_final(server: ForkServer, first: Job, second: Job, pairs: int, timeout_s: float) -> Final:
    """Times two rows against each other, with one ratio from each pair of fresh workers.

    The interval is over the pairs. If they disagree, as many pairs are timed again. That depends on
    their spread and not on who leads, so it gives a lucky row no second chance (Stein's two-stage
    procedure).
    """
    builds = [(job, server.call(job.build, timeout_s)) for job in (first, second)]

    def ratio(pair: int) -> float:
        direction = -1 if pair % 2 else 1
        with contextlib.ExitStack() as stack:
            runners = [
                warm(stack.enter_context(load(server, job, built, timeout_s)))
                for job, built in builds[::direction]
            ]
            if first.row.device == "cpu":
                runners = list(map(_in_short_turns, runners))
            of_first, of_second = take_turns(
                runners, 2, PAIR_BUDGET_MS, max_rounds=MAX_FINAL_ROUNDS, same_core=True
            )[::direction]
        return stats.typical_ratio(second.row.per_batch(of_second), first.row.per_batch(of_first))

    ratios = list(map(ratio, range(pairs)))
    if again := stats.disagree(ratios):
        ratios += map(ratio, range(pairs, 2 * pairs))
    return stats.decide_final(first.row.id, second.row.id, ratios, trimmed=again)


def _in_short_turns(runner: Runner) -> Runner:
    return replace(runner, turn_ms=FINAL_TURN_MS, after_switch_ms=FINAL_AFTER_SWITCH_MS)
