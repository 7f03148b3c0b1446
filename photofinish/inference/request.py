"""What a run asks for, and what preparing a model makes of it. Both cross between processes."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from photofinish.interfaces import CALIBRATION_METHODS, Precision

if TYPE_CHECKING:
    from photofinish.datasets.store import Store
    from photofinish.results import Results

BASELINE = "eager-fp32"
ONNX_BASELINE = "onnx-fp32"
MODULE_FILE = "module.pt"
BATCH_SIZES = (1, 16, 32, 64)
MOST_BATCH_SIZE = 65536


@dataclass(frozen=True, kw_only=True)
class Request:
    """Paths start from `folder`, if there is one. `live` holds a model of the caller."""

    models: tuple[str, ...]
    backends: tuple[str, ...] | None = None
    batch_sizes: tuple[int, ...] | Literal["auto"] | None = None
    devices: tuple[str, ...] = ("auto",)
    data: str | None = None
    calibration_data: str | None = None
    calibration_methods: tuple[str, ...] = CALIBRATION_METHODS
    examples: int | None = 512
    text_column: str | None = None
    label_column: str | None = None
    label_map: dict[str, str] | None = None
    input_shape: tuple[int, ...] | None = None
    inputs: tuple[str, ...] = ()
    outputs: str | None = None
    scores_output: int | None = None
    tokenizer: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    crop_share: float | None = None
    weights: str | None = None
    random_weights: bool = False
    allow_pickle: bool = False
    trust_remote_code: bool = False
    prune: float | None = None
    prune_method: str = "unstructured"
    include_transfers: bool = False
    threads: int | None = None
    folder: str | None = None
    live: str | None = None


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where results came from. What may run code is allowed by the caller, never by a file."""

    results: Results
    path: Path
    live: str | None = None
    allow_pickle: bool = False
    trust_remote_code: bool = False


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


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One row's share of a run, as its workers need it."""

    prepared: Prepared
    variant: str
    device: str
    batch_size: int
    threads: int
    include_transfers: bool
