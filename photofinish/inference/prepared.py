"""What preparing a model for inference makes of a request. It crosses between processes."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from photofinish.request import Entrant

if TYPE_CHECKING:
    from photofinish.datasets.store import Store

ONNX_BASELINE = "onnx-fp32"
MODULE_FILE = "module.pt"


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A model and its data, on disk. `inputs` holds `scored` examples, then any probes.

    `pruned` is the same but for the module, and `facts` say what was done to that.
    """

    name: str
    module_file: Path
    import_path: list[str]
    artifact_key: str
    baseline: str
    fixed_batch_size: int | None
    inputs: Store
    scored: int
    labels: list[int] | None
    classifies: bool | None
    scores_output: int
    calibration: Store | None
    calibration_methods: tuple[str, ...]
    entrants: list[Entrant]
    params: dict[str, Any]
    notes: list[str]
    facts: dict[str, Any] = field(default_factory=dict)
    pruned: Prepared | None = None

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(entrant.device for entrant in self.entrants))

    @property
    def example_bytes(self) -> int:
        return self.inputs.example_bytes


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One row's share of a run, as its workers need it."""

    prepared: Prepared
    variant: str
    device: str
    batch_size: int
    threads: int
    include_transfers: bool
