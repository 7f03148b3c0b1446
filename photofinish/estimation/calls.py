"""The calls that estimates and preflights make in a worker."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from photofinish.estimation import gpus
from photofinish.estimation.roofline import Cost
from photofinish.estimation.trace import Hardware, Operator, Trace
from photofinish.processes.remote import remote
from photofinish.request import Destination, Request
from photofinish.results.schema import MB

if TYPE_CHECKING:
    from photofinish.estimation.weightless_model import WeightlessModel


def preload_modules(scenario: str | None = None) -> None:
    """Imports what traces a step of this scenario, or without one, of any."""
    from photofinish.estimation import weightless_model  # noqa: F401
    from photofinish.estimation.scenarios.table import MODULES, estimated

    for name in MODULES:
        if scenario in (name, None):
            estimated(name)


@remote
def check_flags(request: Request, destination: Destination) -> None:
    """Refuses flags that no model of this request could take, before any model is built."""
    from photofinish.estimation.scenarios.table import refuse_foreign_flags, scenario_for

    possible = [scenario_for(request, is_language_model=each) for each in (False, True)]
    refuse_foreign_flags(possible, request, destination)


@remote
def build_model(name: str, request: Request, folder: Path, weightless: bool) -> WeightlessModel:
    """Builds a model for estimates, for the worker to keep."""
    from photofinish.estimation.weightless_model import WeightlessModel

    return WeightlessModel(name, request, folder, weightless)


@remote
def time_operators(calls: list[bytes], device: str, threads: int) -> dict[bytes, Cost | str]:
    """Times each operator by itself. One that cannot be run gets the reason in place of a cost."""
    from photofinish.estimation.operator_times import costs_of

    return costs_of(calls, device, threads)


@remote
def warm_operators(calls: list[bytes], device: str) -> None:
    from photofinish.estimation.operator_times import warm

    warm(calls, device)


@remote
def time_transfer(device: str) -> float:
    from photofinish.estimation.operator_times import transfer_gb_s

    return transfer_gb_s(device)


@remote
def draw_operators(seeds: range, hardware: Hardware) -> list[Operator]:
    from photofinish.estimation.learned.spread import operators_of

    return operators_of(seeds, hardware)


@remote
def describe_gpu(device: str) -> tuple[str, int, tuple[int, int]]:
    """Returns a GPU's full name, its memory in MB and its compute capability."""
    import torch

    found = torch.cuda.get_device_properties(device)
    return found.name, found.total_memory // MB, (found.major, found.minor)


@remote
def hardware_of(device: str) -> Hardware:
    """Describes a device of this machine."""
    import psutil

    if device == "cpu":
        return Hardware(kind="cpu", capacity_bytes=psutil.virtual_memory().total)
    _, memory_mb, capability = describe_gpu.function(device)
    return gpus.on_gpu(capability, memory_mb)


@remote
def trace_row(scenario: str, eager_spec: object, hardware: Hardware) -> Trace | None:
    """Traces a job's `eager_spec`. Returns None if its scenario cannot be estimated."""
    from photofinish.estimation.fake_gpu import hide_gpus
    from photofinish.estimation.scenarios.table import MODULES, estimated

    hide_gpus()
    return estimated(scenario).trace_row(eager_spec, hardware) if scenario in MODULES else None
