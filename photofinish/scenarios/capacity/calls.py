"""The capacity scenario's functions that run in workers."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from photofinish.processes.remote import remote

if TYPE_CHECKING:
    from photofinish.scenarios.capacity.instance import Instance


@dataclass(frozen=True, kw_only=True)
class Service:
    """What every instance loads: the folder of an export, and the pickled list of requests."""

    export: Path
    requests: Path
    device: str
    import_path: list[str]
    model_only: bool


@remote
def open_instance(service: Service, threads: int, cpus: list[int]) -> Instance:
    """Makes an instance for the worker to keep."""
    from photofinish.scenarios.capacity.instance import Instance

    return Instance(service, threads, cpus)
