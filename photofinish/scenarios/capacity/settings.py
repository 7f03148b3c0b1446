"""The values that describe a way to serve a model, and what the user asks of it."""

from dataclasses import dataclass
from typing import Any

from photofinish.request import Request

TRIAL_S = 6.0


@dataclass(frozen=True, kw_only=True)
class Setting:
    """Instances that share one queue.

    An idle instance takes up to `batch_size` requests. It starts once the batch is full, or once
    the oldest request has waited for `max_wait_ms`.
    """

    instances: int = 1
    threads: int = 1
    batch_size: int = 1
    max_wait_ms: float = 0


@dataclass(frozen=True, kw_only=True)
class Goal:
    """The options of the command. `instances` and `threads` are searched for unless given."""

    max_p99_ms: float
    model_only: bool = False
    trial_s: float = TRIAL_S
    instances: tuple[int, ...] = ()
    threads: int | None = None

    @classmethod
    def of(cls, request: Request) -> "Goal":
        own: dict[str, Any] = request.own_options or {}
        return cls(
            max_p99_ms=own["max_p99_ms"],
            model_only=bool(own.get("model_only")),
            trial_s=own.get("trial_seconds") or TRIAL_S,
            instances=tuple(sorted(set(own.get("instances") or ()))),
            threads=request.threads,
        )
