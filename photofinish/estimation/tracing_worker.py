"""The parent's handle on a worker that holds a model and traces its steps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from photofinish.errors import InputError, RowFailure
from photofinish.estimation.calls import build_model
from photofinish.estimation.trace import Case, Trace
from photofinish.processes.proxy import Proxy
from photofinish.processes.worker import ForkServer, Worker
from photofinish.request import Request
from photofinish.storage import cache

if TYPE_CHECKING:
    from photofinish.estimation.weightless_model import WeightlessModel

MAX_REAL_PARAMETERS = 2**28


class TracingWorker:
    """Builds a model without weights, and again with them if it turns out to need them.

    A model needs its weights if it runs while it is being built.
    """

    def __init__(self, name: str, request: Request, server: ForkServer) -> None:
        self._name, self._request, self._server = name, request, server
        self._held = contextlib.ExitStack()
        self._worker: Worker | None = None
        self._weightless = True
        try:
            with self._model() as model:
                self.outlines = model.outlines()
        except (InputError, RowFailure) as error:
            if "meta" not in str(error).lower():
                raise
            self._rebuild_with_weights()

    def trace(self, index: int, case: Case) -> Trace:
        """Traces the step whose outline has this index."""
        try:
            with self._model() as model:
                return model.trace(index, case)
        except RowFailure:
            # Only a trial run shows whether a model takes a dictionary, or one batch size alone.
            if not self._weightless or self.outlines[index].parameters > MAX_REAL_PARAMETERS:
                raise
        self._rebuild_with_weights()
        with self._model() as model:
            return model.trace(index, case)

    def close(self) -> None:
        self._held.close()

    def _rebuild_with_weights(self) -> None:
        self._weightless = False
        with self._model() as model:
            self.outlines = model.outlines()

    @contextlib.contextmanager
    def _model(self) -> Iterator[WeightlessModel]:
        """Yields a proxy of the model. A failure ends its worker, and the next use starts one."""
        try:
            if not (self._worker and self._worker.alive):
                folder = self._held.enter_context(cache.scratch())
                self._worker = self._held.enter_context(self._server.spawn())
                self._worker.keep(build_model(self._name, self._request, folder, self._weightless))
            yield cast("WeightlessModel", Proxy(self._worker))
        except BaseException:
            self.close()
            raise
