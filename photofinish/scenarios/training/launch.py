"""Starts the processes of a distributed row. Rank 0 is the row's worker, and the rest its crew."""

import dataclasses
import uuid

from photofinish.processes import torchrun
from photofinish.processes.ranks import LocalCrew
from photofinish.processes.worker import Call, ForkServer, Worker
from photofinish.scenarios.training.specs import Cell

# What every rank must have in common with rank 0.
SHARED = ("weights", "code", "input_shapes", "optimizer", "learning_rate")


def start(cell: Cell, threads: int, server: ForkServer, timeout_s: float) -> tuple[Worker, Call]:
    """Rank 0's worker, and the call that opens its workload."""
    team, worker = uuid.uuid4().hex, server.spawn(timeout_s)
    if torchrun.world_size():
        order = {
            "model": cell.prepared.name,
            "shared": {key: cell.prepared.params.get(key) for key in SHARED},
            "recipe": dataclasses.asdict(cell.recipe),
            "device": cell.device,
            "batch_size": cell.batch_size,
            "threads": threads,
        }
        worker.crew = torchrun.RemoteCrew(team, order)
    else:
        others = range(1, cell.recipe.processes)
        worker.crew = LocalCrew(server, {r: following(cell, team, r, threads) for r in others})
    return worker, Call("photofinish.scenarios.training.distributed:open_workload", (cell, team))


def following(cell: Cell, team: str, rank: int, threads: int) -> Call:
    return Call("photofinish.scenarios.training.distributed:follow", (cell, team, rank, threads))
