"""Runs a distributed row inside its workers. Rank 0 is timed, and tells the others what to do."""

import contextlib
import os
import socket
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from photofinish.measure import clock
from photofinish.measure.memory import start_meter
from photofinish.measure.rounds import MAX_CALLS_PER_TURN, TURN_MS
from photofinish.measure.runner import MEMORY_CALLS
from photofinish.processes import torchrun
from photofinish.results.schema import Memory
from photofinish.scenarios.training.figures import RankTimes
from photofinish.scenarios.training.specs import RowSpec
from photofinish.scenarios.training.workload import Training
from photofinish.system.machine import usable_cores

# The turns with and without communication come in a balanced order.
SKIPS_COMMUNICATION = (False, True, True, False) * 3


@contextlib.contextmanager
def open_workload(spec: RowSpec, team: str, artifact: Path) -> Iterator["Leader"]:
    yield Leader(RankWorkload(spec, team, 0))


def follow(spec: RowSpec, team: str, rank: int, threads: int) -> None:
    """Runs the commands of rank 0 until the worker is ended, and sleeps between them."""
    torch.set_num_threads(threads)
    device = torch.device(spec.device)
    if device.type == "cuda":
        offset = int(os.environ["LOCAL_RANK"]) if torchrun.world_size() else rank
        device = torch.device("cuda", (device.index or 0) + offset)
    meter = start_meter(device)
    member, checked = RankWorkload(replace(spec, device=str(device)), team, rank), 0
    while True:
        name, *arguments = member.broadcast()
        if name == "outputs" and (checked := checked + 1) <= MEMORY_CALLS:
            member.memory = meter.read()
        getattr(member, name)(*arguments)


def join(device: torch.device, store: Any, rank: int, world_size: int) -> None:
    """Joins the process group, with NCCL's watchdog switched off.

    The parent enforces the time limits, and suspends rank 0 during another row's turn.
    """
    os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        timeout=torchrun.PATIENCE,
        world_size=world_size,
        rank=rank,
        store=store,
    )


class RankWorkload(Training):
    """The part of the workload that every rank runs alike."""

    def __init__(self, spec: RowSpec, team: str, rank: int) -> None:
        count = spec.recipe.processes
        if torchrun.world_size():
            store, here = torchrun.connect(team), min(int(os.environ["LOCAL_WORLD_SIZE"]), count)
        else:
            store, here = distributed.FileStore(str(spec.prepared.setup_file.parent / team)), count
            # The first interface is the loopback, which no other machine can reach.
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, socket.if_indextoname(1))
        join(torch.device(spec.device), store, rank, count)
        self._commands: Any = distributed.new_group(backend="gloo", timeout=torchrun.PATIENCE)
        super().__init__(spec, rank)
        self._shares_cores = here * torch.get_num_threads() > usable_cores()
        self.memory = Memory()

    @property
    def ran(self) -> dict[str, Any]:
        facts = {"collectives": str(distributed.get_backend()), "shares_cores": self._shares_cores}
        return super().ran | facts

    def broadcast(self, *command: Any) -> Any:
        """Returns, on every rank, the command that rank 0 gave."""
        distributed.broadcast_object_list(box := [command], 0, self._commands)
        return box[0]

    def steps(self, calls: int) -> list[float]:
        return clock.time_calls(self, calls)

    def rest(self) -> None:
        self.drain()
        self.splits.take()

    def extra_figures(self, calls: int) -> list[RankTimes]:
        """Times the step with and without communication, and gathers all ranks' times."""
        times_ms: dict[bool, list[float]] = {False: [], True: []}
        for skips in SKIPS_COMMUNICATION:
            distributed.barrier(self._commands)
            with self._trainer.without_communication() if skips else contextlib.nullcontext():
                turn_ms = self.steps(self.lead_in + 1 + calls)[-calls:]
                self.drain()
            times_ms[skips].append(statistics.median(turn_ms) / self.steps_per_call)
        found: list[Any] = [None] * distributed.get_world_size()
        own = RankTimes(socket.gethostname(), times_ms[False], times_ms[True], self.memory)
        distributed.all_gather_object(found, own, self._commands)
        return found


class Leader:
    """The workload of rank 0, which has the other ranks do whatever it does."""

    def __init__(self, own: RankWorkload) -> None:
        self._own, self._announced = own, 0
        self.scored_batches, self.splits, self.lead_in = own.scored_batches, own.splits, own.lead_in
        self.wait, self.shorten, self.steps_per_call = own.wait, own.shorten, 1

    @property
    def ran(self) -> dict[str, Any]:
        return self._own.ran

    def announce(self, calls: int) -> None:
        self._own.broadcast("steps", calls)
        self._announced = calls

    def step(self) -> None:
        if not self._announced:
            self.announce(1)
        self._announced -= 1
        self._own.step()

    def stage(self, batches: Iterable[int]) -> None:
        self._on_all_ranks("stage", list(batches))

    def stream(self) -> None:
        self._on_all_ranks("stream")
        self.steps_per_call = self._own.steps_per_call

    def drain(self) -> None:
        self._own.drain()
        self._own.broadcast("rest")

    def outputs(self) -> clock.Outputs:
        return self._on_all_ranks("outputs")

    def extra_figures(self) -> list[RankTimes]:
        call_ms = clock.time_calls(self, self.lead_in + 1)[-1]
        return self._on_all_ranks(
            "extra_figures", min(int(TURN_MS / call_ms) + 1, MAX_CALLS_PER_TURN)
        )

    def _on_all_ranks(self, name: str, *arguments: Any) -> Any:
        self._own.broadcast(name, *arguments)
        return getattr(self._own, name)(*arguments)
