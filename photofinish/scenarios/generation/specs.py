"""The values that describe a language model and its rows. They pass between processes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from photofinish.loading.language_source import Source
from photofinish.request import PlannedVariant
from photofinish.results.schema import Ceilings


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """The size of one request. `phase` is `both`, or `prefill` or `decode` to time that alone."""

    prompt_tokens: int
    new_tokens: int
    beams: int = 1
    phase: str = "both"


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """`tokens_file` holds the text, whose first `windows` of `window` tokens give the perplexity.

    `baselines` are by device, and `ceilings` by device and variant.
    """

    scenario: ClassVar[str] = "generation"
    name: str
    source: Source
    sweep: list[Lengths]
    planned_variants: list[PlannedVariant]
    baselines: dict[str, PlannedVariant]
    tokens_file: Path = Path()
    windows: int = 0
    window: int = 0
    calibration: list[int] = field(default_factory=list)
    ceilings: dict[tuple[str, str], Ceilings] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    example_bytes: int = 0
    fixed_batch_size: int | None = None

    @property
    def devices(self) -> list[str]:
        return list(self.baselines)


@dataclass(frozen=True, kw_only=True)
class RowSpec:
    """Everything that a row's worker needs in order to run it."""

    prepared: Prepared
    variant: str
    device: str
    batch_size: int
    lengths: Lengths
