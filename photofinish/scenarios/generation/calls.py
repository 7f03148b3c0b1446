"""The generation scenario's functions that run in workers."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from photofinish.measure.clock import Workload
from photofinish.measure.jobs import Built
from photofinish.processes.remote import remote
from photofinish.results.schema import Machine, Row
from photofinish.scenarios.generation.specs import RowSpec
from photofinish.scenarios.scenario import Draft
from photofinish.scenarios.variants import variant_of


@remote
def build(spec: RowSpec) -> Built:
    """Builds an engine's artifact. Other variants do all their work on loading."""
    from photofinish.scenarios.generation import engines

    os.chdir(spec.prepared.source.folder)
    backend, _ = variant_of(spec.variant, spec.prepared.candidates)
    return engines.build(spec) if backend.engine else Built()


@remote
def open_workload(
    spec: RowSpec, artifact: Path = Path()
) -> contextlib.AbstractContextManager[Workload]:
    return _opened(spec, artifact)


@contextlib.contextmanager
def _opened(spec: RowSpec, artifact: Path) -> Iterator[Workload]:
    import torch

    from photofinish.scenarios.generation.prompted import PromptedGeneration
    from photofinish.scenarios.generation.workload import Generation

    os.chdir(spec.prepared.source.folder)
    with torch.no_grad():
        yield (PromptedGeneration if spec.prepared.prompts else Generation)(spec, artifact)


@remote
def pack(spec: RowSpec, artifact: Path, draft: Path, warnings: list[str]) -> Draft:
    from photofinish.scenarios.generation import export_files

    os.chdir(spec.prepared.source.folder)
    return export_files.pack(spec, artifact, draft, warnings)


@remote
def verify(spec: RowSpec, row: Row, same_machine: bool) -> dict[str, Any]:
    from photofinish.scenarios.generation import export_check

    return export_check.verify(spec, row, same_machine)


@remote
def describe(
    draft: Path, row: Row, measured_on: Machine, built_on: Machine, checked: dict[str, Any]
) -> None:
    from photofinish.scenarios.generation import export_files

    export_files.describe(draft, row, measured_on, built_on, checked)
