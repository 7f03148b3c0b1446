"""A stand-in, in the parent, for the object that a worker keeps."""

import functools
from collections.abc import Callable
from typing import Any

from photofinish.processes.worker import Worker


class Proxy:
    """Sends each method call to the worker's object. Arguments must be given by position.

    Cast a proxy to the class of that object, so that mypy checks the calls.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._worker.ask, method)
