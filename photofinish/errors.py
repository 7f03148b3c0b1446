"""The exceptions that become a message or a row's status."""

import re
from typing import Literal

Failure = Literal["unavailable", "failed", "oom", "timeout"]
COLOUR = re.compile(r"\x1b\[[\d;]*m")
OUT_OF_MEMORY_PHRASES = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "failed to allocate memory",
    "bad_alloc",
    "status_alloc_failed",
)


class InputError(Exception):
    """Something the user gave cannot be used. The message names the cause and the cure."""


class Unavailable(Exception):
    """A variant cannot run as its name says, on this machine or for this model."""


class ExportWarning(UserWarning):
    """An export is written in a worse form than its backend usually gives."""


class RowFailure(Exception):
    """A worker could not do what it was asked; `status` is the row's status."""

    def __init__(self, status: Failure, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


class WorkerDied(RowFailure):
    """A worker's process ended without an answer."""


class OutOfTime(RowFailure):
    """The run's time budget has no room for a step."""

    def __init__(self, reason: str = "it did not fit in the time budget") -> None:
        super().__init__("timeout", reason)
        self.args = (reason,)


def is_out_of_memory(error: BaseException) -> bool:
    """Tells whether memory ran out. Runtimes report that in the text of many types of error."""
    text = str(error).lower()
    return isinstance(error, MemoryError) or any(each in text for each in OUT_OF_MEMORY_PHRASES)


def root_cause(error: BaseException) -> BaseException:
    """Follows `raise ... from ...` back to the first exception."""
    seen = [error]
    while (cause := seen[-1].__cause__) is not None and cause not in seen:
        seen.append(cause)
    return seen[-1]


def one_line(error: BaseException, limit: int = 300) -> str:
    """Describes an error in at most `limit` characters.

    Libraries put advice, paths and source code before the cause. A long message therefore keeps
    its start, and then the exception that it wraps or else its own end.
    """
    text = _flattened(error)
    if len(text) <= limit:
        return text
    if (cause := root_cause(error)) is not error:
        start = f"{text[: limit // 4]}… caused by "
        return start + one_line(cause, max(limit - len(start), 2))
    half = limit // 2
    return f"{text[:half]}…{text[len(text) - (limit - half - 1) :]}"


def _flattened(error: BaseException) -> str:
    return " ".join(COLOUR.sub("", f"{type(error).__name__}: {error}").split())
