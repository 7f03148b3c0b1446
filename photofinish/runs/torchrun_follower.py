"""What every rank but the first does under torchrun: it lends a worker to rank 0's rows."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from photofinish.errors import InputError, RowFailure
from photofinish.processes import torchrun
from photofinish.processes.ranks import LocalRanks
from photofinish.processes.remote import Call
from photofinish.processes.worker import GLANCE_S, ForkServer
from photofinish.request import Request
from photofinish.runs.run import check, prepare
from photofinish.scenarios.training import launch
from photofinish.scenarios.training.recipes import Recipe
from photofinish.scenarios.training.specs import RowSpec
from photofinish.storage import cache


def follow(request: Request, server: ForkServer) -> None:
    """Each rank prepares the model for itself, so the nodes need no shared disk."""
    rank, number = torchrun.rank(), 1
    teams: dict[str, LocalRanks] = {}
    with contextlib.ExitStack() as folders:

        @functools.cache
        def prepared(name: str) -> Any:
            _, devices, machine = check(request, server)
            folder = folders.enter_context(cache.scratch())
            return prepare(name, request, devices, machine, server, folder)

        while (orders := torchrun.posted(number)) != [None]:
            number += len(orders)
            for order in filter(None, orders):
                if (team := order["team"]) in teams:
                    teams.pop(team).close()
                elif "recipe" in order and rank < order["recipe"]["processes"]:
                    try:
                        teams[team] = LocalRanks(server, {rank: _call(order, rank, prepared)})
                    except (InputError, RowFailure) as error:
                        torchrun.report(team, RowFailure("failed", f"rank {rank}: {error}"))
            for team in [team for team, other_ranks in teams.items() if other_ranks.failures()]:
                torchrun.report(team, teams.pop(team).failures()[0])
            time.sleep(0 if orders else GLANCE_S)


def _call(order: dict[str, Any], rank: int, prepared: Callable[[str], Any]) -> Call:
    own = prepared(order["model"])
    if unlike := [key for key, value in order["shared"].items() if own.params.get(key) != value]:
        raise InputError(
            f"its {unlike[0]} is not rank 0's; give every node the same files and the same command"
        )
    recipe, size = Recipe(**order["recipe"]), order["batch_size"]
    spec = RowSpec(prepared=own, recipe=recipe, device=order["device"], batch_size=size)
    return launch.following(spec, order["team"], rank, order["threads"])
