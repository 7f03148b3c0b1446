"""The values that describe a language model and its rows. They pass between processes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from photofinish.loading.language_source import Source
from photofinish.request import PlannedVariant
from photofinish.results.schema import Ceilings
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.variants import Candidate

# These are in a prepared model's folder. All but the first may be absent.
TOKENS_FILE, CALIBRATION_FILE, PROMPTS_FILE = "tokens.npy", "calibration.npy", "prompts.json"
TOKENIZER_FOLDER = "tokenizer"
MAX_REQUESTS = 500


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A model with its text, whose first `windows` of `window` tokens give the perplexity.

    `prompts` counts the user's own prompts, and `first_prompt` is the first as it was given.
    `baselines` are by device, and `ceilings` by device and variant.
    """

    scenario: ClassVar[str] = "generation"
    name: str
    source: Source
    sweep: list[Lengths]
    planned_variants: list[PlannedVariant]
    baselines: dict[str, PlannedVariant]
    folder: Path = Path()
    artifact_key: str = ""
    vocabulary_size: int = 0
    context: int | None = None
    end_tokens: list[int] = field(default_factory=list)
    prompts: int = 0
    first_prompt: Any = None
    candidates: dict[str, Candidate] = field(default_factory=dict)
    windows: int = 0
    window: int = 0
    calibration: list[int] = field(default_factory=list)
    calibration_id: str | None = None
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
    threads: int = 1
