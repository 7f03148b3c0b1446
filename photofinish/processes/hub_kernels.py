"""Keeps Transformers from fetching native kernels from the Hub, unless the user trusts its code.

Transformers asks for kernels as it imports or builds some models, and no setting stops that. The
`kernels` package itself must stay visible: without it Transformers defines other classes, and a
pickled model could not pass between a worker and the user's own process.
"""

import contextlib
import importlib.util
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any
from unittest import mock

_TRUSTED = ContextVar("hub_kernels_trusted", default=False)


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Give the libraries that are imported meanwhile a `get_kernel` that needs `allowed`.

    The user's own code is imported later, and gets the real function.
    """
    # Older releases of Transformers do not install the package, and a user's module may hide it.
    package = importlib.util.find_spec("kernels") and importlib.import_module("kernels")
    if not (real := getattr(package, "get_kernel", None)):
        yield
        return

    def get_kernel(repo_id: str, *args: Any, **options: Any) -> Any:
        if _TRUSTED.get():
            return real(repo_id, *args, **options)
        # Transformers takes this error to mean that an optional kernel is absent.
        raise FileNotFoundError(f"the Hub's kernel {repo_id} runs only with --trust-remote-code")

    with mock.patch("kernels.get_kernel", get_kernel):
        yield


@contextlib.contextmanager
def allowed(trust_remote_code: bool) -> Iterator[None]:
    """Let a model that is loaded meanwhile fetch the kernels that it names, if it is trusted."""
    token = _TRUSTED.set(trust_remote_code)
    try:
        yield
    finally:
        _TRUSTED.reset(token)
