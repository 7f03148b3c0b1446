"""A distributed row inside its workers. Rank 0 is timed, and tells the others what to do."""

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
from photofinish.scenarios.training.figures import Surveyed
from photofinish.scenarios.training.specs import RowSpec
from photofinish.scenarios.training.workload import Training
from photofinish.system.machine import usable_cores

# Turns with and without communication, in balanced order.
SILENT_TURNS = (False, True, True, False) * 3


@contextlib.contextmanager
def open_workload(spec: RowSpec, team: str, artifact: Path) -> Iterator["Leader"]:
    yield Leader(Member(spec, team, 0))


def follow(spec: RowSpec, team: str, rank: int, threads: int) -> None:
    """Until the worker is ended. Between orders it sleeps."""
    torch.set_num_threads(threads)
    device = torch.device(spec.device)
    if device.type == "cuda":
        place = int(os.environ["LOCAL_RANK"]) if torchrun.world_size() else rank
        device = torch.device("cuda", (device.index or 0) + place)
    meter = start_meter(device)
    member, checked = Member(replace(spec, device=str(device)), team, rank), 0
    while True:
        name, *arguments = member.agree()
        if name == "outputs" and (checked := checked + 1) <= MEMORY_CALLS:
            member.memory = meter.read()
        getattr(member, name)(*arguments)


def join(device: torch.device, store: Any, rank: int, world_size: int) -> None:
    """The parent keeps the time limits, and suspends rank 0 during another row's turn."""
    os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        timeout=torchrun.PATIENCE,
        world_size=world_size,
        rank=rank,
        store=store,
    )


class Member(Training):
    """What every rank does alike."""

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
        self._orders: Any = distributed.new_group(backend="gloo", timeout=torchrun.PATIENCE)
        super().__init__(spec, rank)
        self._crowded = here * torch.get_num_threads() > usable_cores()
        self.memory = Memory()

    @property
    def ran(self) -> dict[str, Any]:
        facts = {"collectives": str(distributed.get_backend()), "shares_cores": self._crowded}
        return super().ran | facts

    def agree(self, *order: Any) -> Any:
        """Every rank gets what rank 0 gives."""
        distributed.broadcast_object_list(box := [order], 0, self._orders)
        return box[0]

    def steps(self, calls: int) -> list[float]:
        return clock.time_calls(self, calls)

    def rest(self) -> None:
        self.drain()
        self.splits.take()

    def survey(self, calls: int) -> list[Surveyed]:
        times_ms: dict[bool, list[float]] = {False: [], True: []}
        for silent in SILENT_TURNS:
            distributed.barrier(self._orders)
            with self._trainer.silenced() if silent else contextlib.nullcontext():
                turn_ms = self.steps(self.lead_in + 1 + calls)[-calls:]
                self.drain()
            times_ms[silent].append(statistics.median(turn_ms) / self.steps_per_call)
        found: list[Any] = [None] * distributed.get_world_size()
        own = Surveyed(socket.gethostname(), times_ms[False], times_ms[True], self.memory)
        distributed.all_gather_object(found, own, self._orders)
        return found


class Leader:
    def __init__(self, own: Member) -> None:
        self._own, self._announced = own, 0
        self.scored_batches, self.splits, self.lead_in = own.scored_batches, own.splits, own.lead_in
        self.wait, self.shorten, self.steps_per_call = own.wait, own.shorten, 1

    @property
    def ran(self) -> dict[str, Any]:
        return self._own.ran

    def announce(self, calls: int) -> None:
        self._own.agree("steps", calls)
        self._announced = calls

    def step(self) -> None:
        if not self._announced:
            self.announce(1)
        self._announced -= 1
        self._own.step()

    def stage(self, batches: Iterable[int]) -> None:
        self._together("stage", list(batches))

    def stream(self) -> None:
        self._together("stream")
        self.steps_per_call = self._own.steps_per_call

    def drain(self) -> None:
        self._own.drain()
        self._own.agree("rest")

    def outputs(self) -> clock.Outputs:
        return self._together("outputs")

    def survey(self) -> list[Surveyed]:
        call_ms = clock.time_calls(self, self.lead_in + 1)[-1]
        return self._together("survey", min(int(TURN_MS / call_ms) + 1, MAX_CALLS_PER_TURN))

    def _together(self, name: str, *arguments: Any) -> Any:
        self._own.agree(name, *arguments)
        return getattr(self._own, name)(*arguments)
