"""Runs independent calls side by side, each in a worker of its own."""

import contextlib
import multiprocessing.connection
from collections import deque
from collections.abc import Sequence

from photofinish.errors import InputError, RowFailure
from photofinish.processes.remote import Call, Result
from photofinish.processes.worker import ForkServer, Worker


def call_side_by_side(
    server: ForkServer, calls: Sequence[Call[Result]], timeout_s: float, max_workers: int
) -> list[Result | InputError | RowFailure]:
    """Returns each call's result, or its error. No worker is left when it returns."""
    results: dict[int, Result | InputError | RowFailure] = {}
    waiting = deque(enumerate(calls))
    running: dict[Worker, int] = {}
    with contextlib.ExitStack() as stack:
        while waiting or running:
            if waiting and len(running) < max_workers:
                index, call = waiting.popleft()
                try:
                    worker = stack.enter_context(server.spawn(timeout_s))
                except RowFailure as failure:
                    results[index] = failure
                    continue
                worker.start(call)
                running[worker] = index
                continue
            oldest = next(iter(running))
            channels = {worker.channel: worker for worker in running}
            answered = multiprocessing.connection.wait(channels, oldest.seconds_left())
            with next((channels[each] for each in channels if each in answered), oldest) as worker:
                index = running.pop(worker)
                try:
                    results[index] = worker.result()
                except (InputError, RowFailure) as error:
                    results[index] = error
    return [results[index] for index in range(len(calls))]
