"""The values that describe a model prepared for training. They pass between processes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from photofinish.loading.language_source import Source
from photofinish.scenarios.training.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class DevicePlan:
    """What one device can run.

    `lacks` says why a precision or a switch cannot run, and under the empty key why nothing can.

    `narrow` is a mixed precision that its hardware has, if any.
    """

    recipes: list[Recipe]
    lacks: dict[str, str]
    narrow: str | None
    max_processes: int


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A model that is ready to train.

    A language model is built from its `source` on its device, and any other is in `module_file`.
    """

    scenario: ClassVar[str] = "training"
    name: str
    device_plans: dict[str, DevicePlan]
    params: dict[str, Any]
    source: Source | None = None
    module_file: Path = Path()
    setup_file: Path = Path()
    import_path: list[str] = field(default_factory=list)
    folder: str = "."
    convolutional: bool = False
    notes: list[str] = field(default_factory=list)
    example_bytes: int = 0
    fixed_batch_size: int | None = None

    @property
    def devices(self) -> list[str]:
        return list(self.device_plans)


@dataclass(frozen=True, kw_only=True)
class RowSpec:
    """Everything that a row's worker needs in order to run it."""

    prepared: Prepared
    recipe: Recipe
    device: str
    batch_size: int
