"""Starts the processes of a distributed row. Rank 0 is the worker that is timed."""

import dataclasses
import uuid

from photofinish.processes import torchrun
from photofinish.processes.ranks import LocalRanks
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer, Worker
from photofinish.scenarios.training.specs import RowSpec

# What every rank must have in common with rank 0.
SHARED = ("weights", "code", "input_shapes", "optimizer", "learning_rate")


def start(spec: RowSpec, threads: int, server: ForkServer, timeout_s: float) -> tuple[Worker, Call]:
    """Rank 0's worker, and the call that opens its workload."""
    team, worker = uuid.uuid4().hex, server.spawn(timeout_s)
    if torchrun.world_size():
        order = {
            "model": spec.prepared.name,
            "shared": {key: spec.prepared.params.get(key) for key in SHARED},
            "recipe": dataclasses.asdict(spec.recipe),
            "device": spec.device,
            "batch_size": spec.batch_size,
            "threads": threads,
        }
        worker.other_ranks = torchrun.RemoteRanks(team, order)
    else:
        others = range(1, spec.recipe.processes)
        worker.other_ranks = LocalRanks(
            server, {r: following(spec, team, r, threads) for r in others}
        )
    return worker, Call("photofinish.scenarios.training.distributed:open_workload", (spec, team))


def following(spec: RowSpec, team: str, rank: int, threads: int) -> Call:
    return Call("photofinish.scenarios.training.distributed:follow", (spec, team, rank, threads))
