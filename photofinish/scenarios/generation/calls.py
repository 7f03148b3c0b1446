"""The generation scenario's functions that run in workers."""

from contextlib import AbstractContextManager
from pathlib import Path

from photofinish.measure.clock import Workload
from photofinish.processes.remote import remote
from photofinish.scenarios.generation.specs import RowSpec


@remote
def open_workload(spec: RowSpec, artifact: Path = Path()) -> AbstractContextManager[Workload]:
    from photofinish.scenarios.generation import workload

    return workload.open_workload(spec, artifact)
