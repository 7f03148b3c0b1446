"""What a run asks for, and what preparing a model makes of it. Both cross between processes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from photofinish.datasets.store import Store
from photofinish.interfaces import CALIBRATION_METHODS, Precision

BASELINE = "eager-fp32"


@dataclass(frozen=True, kw_only=True)
class Request:
    models: tuple[str, ...]
    backends: tuple[str, ...] | None = None
    batch_sizes: tuple[int, ...] = (1, 16, 32, 64)
    devices: tuple[str, ...] = ("auto",)
    data: str | None = None
    calibration_data: str | None = None
    calibration_methods: tuple[str, ...] = CALIBRATION_METHODS
    examples: int | None = 512
    text_column: str | None = None
    label_column: str | None = None
    input_shape: tuple[int, ...] | None = None
    random_weights: bool = False
    prune: float | None = None
    prune_method: str = "unstructured"
    include_transfers: bool = False
    threads: int | None = None


@dataclass(frozen=True, kw_only=True)
class Entrant:
    variant: str
    precision: Precision
    device: str
    calibrated: bool
    unavailable: str | None


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A model and its data, on disk. `inputs` holds `scored` examples, then any probes.

    `pruned` is the same but for the module, and `facts` say what was done to that.
    """

    name: str
    module_file: Path
    import_path: list[str]
    artifact_key: str
    inputs: Store
    scored: int
    labels: list[int] | None
    calibration: Store | None
    calibration_methods: tuple[str, ...]
    entrants: list[Entrant]
    params: dict[str, Any]
    notes: list[str]
    facts: dict[str, Any] = field(default_factory=dict)
    pruned: "Prepared | None" = None


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One row's share of a run, as its workers need it."""

    prepared: Prepared
    variant: str
    device: str
    batch_size: int
    threads: int
    include_transfers: bool
