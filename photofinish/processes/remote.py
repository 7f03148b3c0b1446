"""Calls that the parent makes and a worker runs, with the types of ordinary functions.

A package declares its remote functions in its `calls.py`. Each imports what it needs in its body,
so the parent never loads PyTorch, and mypy and the test of imports still see both sides.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)


@dataclass(frozen=True)
class Call(Generic[Result]):
    """A function, named as `module:function`, with the arguments to call it with."""

    name: str
    args: tuple[Any, ...] = ()

    def run(self, *more: Any) -> Result:
        """Runs the function in this process, with any further arguments."""
        return pkgutil.resolve_name(self.name)(*self.args, *more)


class remote(Generic[Parameters, Result]):
    """Decorates a function, so that calling it gives a `Call` for a worker to run."""

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        self.function = function

    def __call__(self, *args: Parameters.args, **keywords: Parameters.kwargs) -> Call[Result]:
        if keywords:
            raise TypeError("a remote function takes its arguments by position")
        return Call(f"{self.function.__module__}:{self.function.__name__}.function", args)
