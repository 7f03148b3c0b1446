"""Under torchrun, rank 0's program makes the run, and gives the others orders through the store.

An order starts or ends a rank's worker for one row. Only here does a parent import torch.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from photofinish.errors import InputError, RowFailure, WorkerDied

PATIENCE = timedelta(days=7)


def world_size() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def rank() -> int:
    return int(os.environ["RANK"]) if world_size() else 0


def connect(name: str) -> Any:
    """Connects to the part of torchrun's store that has this name."""
    from torch import distributed

    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise InputError("torchrun does not share its store; use its static or c10d rendezvous")
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    prefix = f"photofinish/{os.environ['TORCHELASTIC_RESTART_COUNT']}/{name}"
    return distributed.PrefixStore(prefix, distributed.TCPStore(host, port, timeout=PATIENCE))


@functools.cache
def _board() -> Any:
    return connect("board")


def post(order: dict[str, Any] | None) -> None:
    """Posts an order for the other ranks. An order of None tells them to exit."""
    _board().set(f"order {_board().add('orders', 1)}", json.dumps(order))


def posted(number: int) -> list[dict[str, Any] | None]:
    """Lists the order with that number, counted from 1, if it has been posted yet."""
    key = f"order {number}"
    return [json.loads(_board().get(key))] if _board().check([key]) else []


def report(team: str, failure: RowFailure) -> None:
    line = json.dumps([isinstance(failure, WorkerDied), failure.status, failure.reason])
    _board().append(f"failures {team}", f"{line}\n")


@contextlib.contextmanager
def leading() -> Iterator[None]:
    """Tells the other ranks to exit when rank 0's run ends, whatever ends it."""
    try:
        yield
    finally:
        if world_size():
            post(None)


class RemoteRanks:
    def __init__(self, team: str, order: dict[str, Any]) -> None:
        self._team = team
        post(order | {"team": team})

    def failures(self) -> list[RowFailure]:
        key = f"failures {self._team}"
        lines = _board().get(key).splitlines() if _board().check([key]) else []
        return [
            (WorkerDied if died else RowFailure)(status, reason)
            for died, status, reason in map(json.loads, lines)
        ]

    def close(self) -> None:
        post({"team": self._team})
