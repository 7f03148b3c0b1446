"""Runs every rank but the first under torchrun. Each lends a worker to rank 0's rows."""

import contextlib
import functools
import time
from typing import Any

from photofinish.errors import InputError, RowFailure
from photofinish.processes import torchrun
from photofinish.processes.ranks import LocalRanks
from photofinish.processes.worker import GLANCE_S, ForkServer
from photofinish.request import Request
from photofinish.runs.run import check, prepare
from photofinish.scenarios.scenario import Preparation
from photofinish.scenarios.table import SCENARIOS
from photofinish.storage import cache


def follow(request: Request, server: ForkServer) -> None:
    """Follows rank 0's orders.

    Each rank prepares the model for itself, so the nodes need no shared disk.
    """
    rank, number = torchrun.rank(), 1
    follow_order = SCENARIOS[request.scenario].follow_order
    teams: dict[str, LocalRanks] = {}
    with contextlib.ExitStack() as folders:

        @functools.cache
        def prepared(name: str) -> Any:
            _, devices, machine = check(request, server)
            folder = folders.enter_context(cache.scratch())
            preparation = Preparation(
                name=name, request=request, devices=devices, machine=machine, folder=folder
            )
            return prepare(preparation, server)

        while (orders := torchrun.posted(number)) != [None]:
            number += len(orders)
            for order in filter(None, orders):
                if (team := order["team"]) in teams:
                    teams.pop(team).close()
                elif follow_order and rank < order.get("processes", 0):
                    try:
                        call = follow_order(order, rank, prepared(order["model"]))
                        teams[team] = LocalRanks(server, {rank: call})
                    except (InputError, RowFailure) as error:
                        torchrun.report(team, RowFailure("failed", f"rank {rank}: {error}"))
            for team in [team for team, other_ranks in teams.items() if other_ranks.failures()]:
                torchrun.report(team, teams.pop(team).failures()[0])
            time.sleep(0 if orders else GLANCE_S)
