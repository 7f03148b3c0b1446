"""What preparing a model for training makes of a request. These values cross between processes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from photofinish.scenarios.generation.specs import Source
from photofinish.scenarios.training.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class Place:
    """A device. `lacks` says why a precision or a switch cannot run, or under "" why nothing can.

    `narrow` is a mixed precision that its hardware has, if any.
    """

    recipes: list[Recipe]
    lacks: dict[str, str]
    narrow: str | None
    max_processes: int


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A language model is built from its `source`, on its device. Any other is in `module_file`."""

    name: str
    source: Source | None
    module_file: Path
    setup_file: Path
    import_path: list[str]
    folder: str
    places: dict[str, Place]
    convolutional: bool
    params: dict[str, Any]
    notes: list[str]
    example_bytes: int
    fixed_batch_size: int | None

    @property
    def devices(self) -> list[str]:
        return list(self.places)


@dataclass(frozen=True, kw_only=True)
class RowSpec:
    """One row's share of a run, as its worker needs it."""

    prepared: Prepared
    recipe: Recipe
    device: str
    batch_size: int
