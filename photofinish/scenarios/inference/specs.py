"""The values that describe a prepared model and its rows. They pass between processes."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from photofinish.request import BASELINE, PlannedVariant
from photofinish.results.schema import Sketch
from photofinish.scenarios.variants import Candidate

if TYPE_CHECKING:
    from photofinish.datasets.free_shapes import FreeShape, Size
    from photofinish.datasets.store import Store
    from photofinish.quality.distances import Padding

ONNX_BASELINE = "onnx-fp32"
MODULE_FILE, SCORER_FILE = "module.pt", "scorer.pkl"
# A row keeps a sketch of its outputs for this many examples, and an export is checked on them.
CHECKED_EXAMPLES = 24


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    """What a model's rows must allow for, and the `warnings` that they carry.

    `batch_size` is a small one that the model has run at, and `noise` the output error between two
    passes of a random model. `precision` is the coarsest that the given model computes in, and
    `padding` is by the index of an output.
    """

    batch_size: int = 2
    noise: float = 0
    keeps_state: bool = False
    precision: str = "fp32"
    padding: dict[int, Padding] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How examples become a batch, and how each one's outputs come out of it.

    Examples with a `shape` differ in size, and are padded to `size` if the user has fixed that.
    `token_axes` maps an output's index to its axes that have a value for each token. If
    `padding_matters`, more padding gives other answers. `counted` outputs are those of a `Counted`
    module, and a model that `decodes` gives token ids.
    """

    shape: FreeShape | None = None
    size: Size = ()
    token_axes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    padding_matters: bool = False
    counted: bool = False
    decodes: bool = False

    @property
    def free(self) -> FreeShape | None:
        return None if self.size else self.shape

    def compares_answers(self, shapes: str) -> bool:
        """Tells whether the outputs of a variant with these `shapes` cannot be subtracted."""
        return self.counted or self.decodes or (self.padding_matters and shapes != "free")


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A model and its data, on disk. `inputs` holds `scored` examples, then any probes.

    `weights` say how much each scored example counts. `reference` sketches the outputs of the
    model as it was given, and `behaviour` is what those calls showed. `pruned` is the same but for
    the module, and `facts` say what was done to that. If a task's or the user's `metrics` score the
    outputs, `SCORER_FILE` lies beside the module.
    """

    scenario: ClassVar[str] = "inference"
    name: str
    planned_variants: list[PlannedVariant]
    inputs: Store
    module_file: Path = Path(MODULE_FILE)
    module_bytes: int = 0
    import_path: list[str] = field(default_factory=list)
    artifact_key: str = ""
    baseline: str = BASELINE
    fixed_batch_size: int | None = None
    scored: int = 0
    labels: list[int] | None = None
    weights: list[float] | None = None
    reference: list[Sketch] = field(default_factory=list)
    behaviour: Behaviour = field(default_factory=Behaviour)
    classifies: bool | None = None
    scores_output: int = 0
    pickled_metric: bytes | None = None
    metrics: tuple[str, ...] = ()
    layout: Layout = field(default_factory=Layout)
    candidates: dict[str, Candidate] = field(default_factory=dict)
    calibration: Store | None = None
    calibration_methods: tuple[str, ...] = ()
    max_calibration_error: float | None = None
    params: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    pruned: Prepared | None = None

    @property
    def devices(self) -> list[str]:
        return list(
            dict.fromkeys(planned_variant.device for planned_variant in self.planned_variants)
        )

    @property
    def example_bytes(self) -> int:
        return self.inputs.example_bytes


@dataclass(frozen=True, kw_only=True)
class RowSpec:
    """Everything that a row's workers need in order to build and run it."""

    prepared: Prepared
    variant: str
    device: str
    batch_size: int
    threads: int
    include_transfers: bool
