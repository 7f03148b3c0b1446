"""The copy-out scenario's functions that run in workers."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from photofinish.processes.remote import remote
from photofinish.scenarios.copyout.layouts import Layout


@remote
def open_workload(
    layout: Layout, method: str, device: str, artifact: Path = Path()
) -> AbstractContextManager[Any]:
    from photofinish.scenarios.copyout import workload

    return workload.open_workload(layout, method, device, artifact)
