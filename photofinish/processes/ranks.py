"""The workers that run the further ranks of a distributed row on this machine."""

from collections.abc import Mapping

from photofinish.errors import RowFailure
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer


class LocalRanks:
    def __init__(self, server: ForkServer, calls: Mapping[int, Call]) -> None:
        self._workers = {rank: server.spawn() for rank in calls}
        self._failures: list[RowFailure] = []
        for rank, call in calls.items():
            self._workers[rank].start(call)

    def failures(self) -> list[RowFailure]:
        for rank, worker in self._workers.items():
            if found := worker.failure():
                self._failures.append(type(found)(found.status, f"rank {rank}: {found.reason}"))
        return self._failures

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
