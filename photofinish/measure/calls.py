"""The calls that the measuring code makes in a worker."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from photofinish.measure.jobs import Built
from photofinish.processes.proxy import Proxy
from photofinish.processes.remote import Call, remote
from photofinish.processes.worker import Worker

if TYPE_CHECKING:
    from photofinish.measure.runner import WorkloadRunner


def preload_modules() -> None:
    """Imports what every measuring worker would otherwise import for itself."""
    from photofinish.measure import runner, yardstick  # noqa: F401


@remote
def nothing_to_build() -> Built:
    """The `build` of a job that stores no artifact and does all its work on loading."""
    return Built()


@remote
def ceiling(device: str, threads: int, kind: str) -> float:
    """Measures the GB/s of `bandwidth`, or the TFLOP/s of a kind of arithmetic such as `bf16`."""
    from photofinish.measure.ceilings import measured

    return measured(device, threads, kind)


@remote
def load_workload(workload: Call[Any], artifact: Path, device: str, threads: int) -> WorkloadRunner:
    """Opens a job's workload on its artifact, for the worker to keep."""
    from photofinish.measure.runner import WorkloadRunner

    return WorkloadRunner(workload.run, artifact, device, threads)


@remote
def load_yardstick(threads: int) -> WorkloadRunner:
    """Opens the yardstick's workload, for the worker to keep."""
    from photofinish.measure import yardstick
    from photofinish.measure.runner import WorkloadRunner

    return WorkloadRunner(yardstick.open_workload, Path(), "cpu", threads)


def runner_in(worker: Worker) -> WorkloadRunner:
    """Returns a proxy whose methods run on the `WorkloadRunner` that the worker keeps."""
    return cast("WorkloadRunner", Proxy(worker))
