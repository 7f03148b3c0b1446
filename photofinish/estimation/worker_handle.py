"""The parent's handle on a worker that holds a model and traces its steps."""

import contextlib
from typing import Any

from photofinish.errors import InputError, RowFailure
from photofinish.estimation.trace import Case, Outline, Trace
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer, Worker
from photofinish.request import Request
from photofinish.storage import cache

MAX_REAL_PARAMETERS = 2**28


class TracingWorker:
    """A model that runs while it is being built needs its weights, and is built again with them."""

    def __init__(self, name: str, request: Request, server: ForkServer) -> None:
        self._name, self._request, self._server = name, request, server
        self._held = contextlib.ExitStack()
        self._worker: Worker | None = None
        self._weightless_build = True
        try:
            self.outlines: list[Outline] = self._ask("outlines")
        except (InputError, RowFailure) as error:
            if "meta" not in str(error).lower():
                raise
            self._weightless_build = False
            self.outlines = self._ask("outlines")

    def trace(self, place: int, case: Case) -> Trace:
        try:
            return self._ask("trace", place, case)
        except RowFailure:
            # Only a trial run shows whether a model takes a dictionary, or one batch size alone.
            if not self._weightless_build or self.outlines[place].parameters > MAX_REAL_PARAMETERS:
                raise
        self._weightless_build = False
        self.outlines = self._ask("outlines")
        return self._ask("trace", place, case)

    def close(self) -> None:
        self._held.close()

    def _ask(self, method: str, *args: object) -> Any:
        """A failure ends the worker, so the next request starts another."""
        try:
            if not (self._worker and self._worker.alive):
                folder = self._held.enter_context(cache.scratch())
                self._worker = self._held.enter_context(self._server.spawn())
                arguments = (self._name, self._request, folder, self._weightless_build)
                self._worker.keep(
                    Call("photofinish.estimation.weightless_model:WeightlessModel", arguments)
                )
            return self._worker.ask(method, *args)
        except BaseException:
            self.close()
            raise
