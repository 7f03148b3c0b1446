"""The inference scenario's functions that run in workers."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from photofinish.measure.clock import Workload
from photofinish.measure.jobs import Built
from photofinish.processes.remote import remote
from photofinish.results.schema import Machine, Row
from photofinish.scenarios.inference.specs import Prepared, RowSpec
from photofinish.scenarios.scenario import Draft


@remote
def build(spec: RowSpec) -> Built:
    from photofinish.scenarios.inference import workload

    return workload.build(spec)


@remote
def open_workload(spec: RowSpec, artifact: Path = Path()) -> AbstractContextManager[Workload]:
    """The worker adds the artifact, once `build` has made it."""
    from photofinish.scenarios.inference import workload

    return workload.open_workload(spec, artifact)


@remote
def check_fresh_worker(prepared: Prepared) -> None:
    from photofinish.scenarios.inference import reference

    reference.check_fresh_worker(prepared)


@remote
def pack(spec: RowSpec, artifact: Path, draft: Path, warnings: list[str]) -> Draft:
    from photofinish.scenarios.inference import export_files

    return export_files.pack(spec, artifact, draft, warnings)


@remote
def verify(spec: RowSpec, row: Row, same_machine: bool) -> dict[str, Any]:
    from photofinish.scenarios.inference import export_check

    return export_check.verify(spec, row, same_machine)


@remote
def describe(
    draft: Path, row: Row, measured_on: Machine, built_on: Machine, checked: dict[str, Any]
) -> None:
    from photofinish.scenarios.inference import export_files

    export_files.describe(draft, row, measured_on, built_on, checked)
