"""Starts the processes of a distributed row. Rank 0 is the worker that is timed."""

import dataclasses
import uuid
from typing import Any

from photofinish.errors import InputError
from photofinish.processes import torchrun
from photofinish.processes.ranks import LocalRanks
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer, Worker
from photofinish.scenarios.training import calls
from photofinish.scenarios.training.recipes import Recipe
from photofinish.scenarios.training.specs import Prepared, RowSpec

# What every rank must have in common with rank 0.
SHARED = ("weights", "code", "input_shapes", "optimizer", "learning_rate")


def start(spec: RowSpec, threads: int, server: ForkServer, timeout_s: float) -> tuple[Worker, Call]:
    """Starts the other ranks, and gives rank 0's worker and the call that opens its workload."""
    team, worker = uuid.uuid4().hex, server.spawn(timeout_s)
    if torchrun.world_size():
        order = {
            "model": spec.prepared.name,
            "shared": {key: spec.prepared.params.get(key) for key in SHARED},
            "recipe": dataclasses.asdict(spec.recipe),
            "processes": spec.recipe.processes,
            "device": spec.device,
            "batch_size": spec.batch_size,
            "threads": threads,
        }
        worker.other_ranks = torchrun.RemoteRanks(team, order)
    else:
        others = range(1, spec.recipe.processes)
        worker.other_ranks = LocalRanks(
            server, {r: calls.follow_first_rank(spec, team, r, threads) for r in others}
        )
    return worker, calls.open_first_rank(spec, team)


def follow_order(order: dict[str, Any], rank: int, prepared: Prepared) -> Call[None]:
    """Gives a further rank's call under torchrun, unless its model is not that of rank 0."""
    if unlike := [
        key for key, value in order["shared"].items() if prepared.params.get(key) != value
    ]:
        raise InputError(
            f"its {unlike[0]} is not rank 0's; give every node the same files and the same command"
        )
    recipe, size = Recipe(**order["recipe"]), order["batch_size"]
    spec = RowSpec(prepared=prepared, recipe=recipe, device=order["device"], batch_size=size)
    return calls.follow_first_rank(spec, order["team"], rank, order["threads"])
