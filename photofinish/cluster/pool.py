"""Keeps an agent on every GPU, or on every node, and hands out tasks until none is left."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from photofinish import __version__
from photofinish.cluster.agent import Agent, Order
from photofinish.errors import InputError, RowFailure, one_line
from photofinish.measure.progress import Progress

MAX_LOSSES = 3
LOOK_S, MAX_WITHOUT_AGENTS_S, CLOSING_S = 2.0, 60.0, 10.0


@dataclass(kw_only=True, eq=False)
class Task:
    """Work for an agent.

    `start` calls the agent, and `finish` takes its answer or failure, with the node's name.
    """

    order: Order
    start: Callable[[Any], Any]
    finish: Callable[[Any, str], None]
    losses: int = 0


@dataclass(frozen=True, kw_only=True)
class Slot:
    node_id: str
    place: int
    name: str
    cpus: int


@dataclass
class _AgentState:
    """An agent and its current task, which is done when `answer` is ready."""

    agent: Any
    answer: Any
    task: Task | None = None

    @property
    def started(self) -> bool:
        """Ray starts an agent only once its cores and GPUs are free, which may be never."""
        return self.task is not None or self.answer is None


def slots(gpus: int) -> Iterator[Slot]:
    """Lists the places for agents.

    Each has that many GPUs and their share of the node's cores, or all the cores if it has no GPU.
    """
    for node in (each for each in ray.nodes() if each["Alive"]):
        cpus, present = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        count = min(present // gpus if gpus else 1, cpus)
        name = f"{node['NodeManagerHostname']}/{node['NodeID'][:8]}"
        for place in range(count):
            yield Slot(node_id=node["NodeID"], place=place, name=name, cpus=cpus // count)


class Pool:
    def __init__(
        self, gpus: int, environment: Mapping[str, str], verbose: bool, progress: Progress
    ) -> None:
        self.tasks: collections.deque[Task] = collections.deque()
        self._gpus, self._progress = gpus, progress
        self._arguments = bool(gpus), environment, verbose
        self._seats: dict[Slot, _AgentState] = {}
        self._false_starts: collections.Counter[Slot] = collections.Counter()

    def work(self) -> None:
        """Runs every task. Nodes may come and go meanwhile, and a finished task may add others."""
        seen = time.monotonic()
        while self.tasks or any(seat.answer and seat.task for seat in self._seats.values()):
            for slot in set(slots(self._gpus)) - set(self._seats) if self.tasks else ():
                self._seats[slot] = self._hire(slot)
            if any(seat.started for seat in self._seats.values()):
                seen = time.monotonic()
            elif time.monotonic() - seen > MAX_WITHOUT_AGENTS_S:
                raise RowFailure("failed", self._why_no_agent())
            for seat in self._seats.values():
                if self.tasks and not seat.answer:
                    seat.task = self._next_task(seat.task)
                    seat.answer = seat.task.start(seat.agent)
            waiting = {seat.answer: slot for slot, seat in self._seats.items() if seat.answer}
            time.sleep(0 if waiting else LOOK_S)
            for answer in ray.wait(list(waiting), timeout=LOOK_S)[0]:
                self._collect(waiting[answer])

    def close(self) -> None:
        """Stops all agents. A busy one is killed, and its workers die with it."""
        idle = [seat.agent.close.remote() for seat in self._seats.values() if not seat.answer]
        with contextlib.suppress(RayError):
            ray.get(idle, timeout=CLOSING_S)
        for seat in self._seats.values():
            ray.kill(seat.agent)

    def _why_no_agent(self) -> str:
        if not self._seats:
            return "the cluster has no node left that can do the rest"
        slot = next(iter(self._seats))
        gpus = f" and {self._gpus} GPU(s)" if self._gpus else ""
        return (
            f"no agent has started in {MAX_WITHOUT_AGENTS_S:g} s: one on {slot.name} needs "
            f"{slot.cpus} core(s){gpus} to itself. See in `ray status` what holds them, and run "
            "again with --resume once they are free"
        )

    def _hire(self, slot: Slot) -> _AgentState:
        there = NodeAffinitySchedulingStrategy(slot.node_id, soft=False)
        needs: Any = {"num_cpus": slot.cpus, "num_gpus": self._gpus, "scheduling_strategy": there}
        agent: Any = ray.remote(**needs)(Agent).remote(slot.cpus, *self._arguments)
        return _AgentState(agent, agent.version.remote())

    def _next_task(self, last: Task | None) -> Task:
        """Takes the next task, and prefers one for the model that the agent has prepared."""
        alike = (each for each in self.tasks if last and each.order is last.order)
        self.tasks.remove(task := next(alike, self.tasks[0]))
        return task

    def _collect(self, slot: Slot) -> None:
        seat = self._seats[slot]
        answer, seat.answer = seat.answer, None
        try:
            found = ray.get(answer)
        except RayError as error:
            ray.kill(self._seats.pop(slot).agent)
            self._lost(slot, seat.task, error)
            return
        if seat.task:
            seat.task.finish(found, slot.name)
        elif found != __version__:
            raise InputError(f"{slot.name} has photofinish {found}; install {__version__} there")

    def _lost(self, slot: Slot, task: Task | None, error: RayError) -> None:
        died = isinstance(error, RayActorError)
        cause = "it or its agent died" if died else one_line(getattr(error, "cause", error))
        if task is None:
            self._false_starts[slot] += 1
            if self._false_starts[slot] >= MAX_LOSSES and slot in slots(self._gpus):
                raise InputError(
                    f"no agent starts on {slot.name} ({str(error).strip().splitlines()[-1]}); "
                    "install photofinish on every node"
                )
            time.sleep(LOOK_S)
        elif (losses := task.losses + 1) < MAX_LOSSES:
            self._progress.note(f"Lost work on {slot.name} ({cause}); it will be run again.")
            task.losses = losses
            self.tasks.appendleft(task)
        else:
            reason = f"it was lost {losses} times, last on {slot.name} ({cause})"
            task.finish(RowFailure("failed", reason), slot.name)
