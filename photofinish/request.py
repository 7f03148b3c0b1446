"""What a run asks for, in any scenario. These values cross between processes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from photofinish.errors import InputError
from photofinish.interfaces import CALIBRATION_METHODS, Precision, Shapes
from photofinish.results.schema import Results

BASELINE = "eager-fp32"
BATCH_SIZES = (1, 16, 32, 64)
MAX_BATCH_SIZE = 65536
MAX_EXAMPLE_VALUES = 2**26
MAX_ROWS = 20_000
MAX_WORKERS = 64
STRATEGIES = ("ddp", "fsdp")
EXAMPLES = 512
TOKENS = 128
MAX_PROCESSES = 4096
# A copy-out's rows get this name where no model gives the shapes.
MADE_UP = "synthetic"
FLAGS = {
    **{"inputs": "input", "calibration_methods": "calibration_method", "optimizers": "optimizer"},
    **{"strategies": "strategy", "parameters": "params", "candidates": "candidate"},
}


def check_example(name: str, shape: Sequence[int]) -> None:
    if not 0 < (count := math.prod(shape)) <= MAX_EXAMPLE_VALUES:
        raise InputError(
            f"{name} has {count:,} values in one example, and may have from 1 to "
            f"{MAX_EXAMPLE_VALUES:,}; give its shape without the batch, or a smaller one"
        )


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of one command. Result files store these fields by name.

    Paths start from `folder`, if there is one, and `live` is the folder that holds a Python
    caller's model. A switch of training, such as `fused`, holds the positions that are swept.
    `own_options` holds those options of a scenario that have no field here.
    """

    models: tuple[str, ...]
    scenario: str = "inference"
    metric: str | None = None
    backends: tuple[str, ...] | None = None
    batch_sizes: tuple[int, ...] | Literal["auto"] | None = None
    devices: tuple[str, ...] = ("auto",)
    data: str | None = None
    calibration_data: str | None = None
    calibration_methods: tuple[str, ...] = CALIBRATION_METHODS
    examples: int | Literal["all"] | None = None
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
    prompt_tokens: tuple[int, ...] | None = None
    new_tokens: tuple[int, ...] | None = None
    beams: int | None = None
    phase: str | None = None
    baseline: str | None = None
    precisions: tuple[str, ...] | None = None
    optimizers: tuple[str, ...] | None = None
    loss: str | None = None
    learning_rate: float | None = None
    workers: tuple[int, ...] | None = None
    compile: tuple[bool, ...] | None = None
    fused: tuple[bool, ...] | None = None
    channels_last: tuple[bool, ...] | None = None
    checkpointing: tuple[bool, ...] | None = None
    seq_len: tuple[int, ...] | None = None
    image_size: tuple[int, ...] | None = None
    epoch_samples: int | None = None
    processes: tuple[int, ...] | None = None
    strategies: tuple[str, ...] | None = None
    parameters: tuple[int, ...] | None = None
    world_sizes: tuple[int, ...] | None = None
    dtypes: tuple[str, ...] | None = None
    totals_gb: tuple[float, ...] | None = None
    include_transfers: bool = False
    threads: int | None = None
    folder: str | None = None
    live: str | None = None
    # The first release sampled in plain proportion, and its result files are rebuilt that way.
    sample_every_class: bool = True
    encoding: str | None = None
    own_options: dict[str, Any] | None = None
    candidates: tuple[str, ...] = ()
    sort_by_length: bool = False
    # The limits on quality that the user typed. Quantization goes as far as they allow.
    limits: dict[str, float] | None = None
    # This file holds a Python caller's metric, which `metric` then only names.
    live_metric: str | None = None
    # A rebuilt request has no metric, but must read the labels that its run read for one.
    had_metric: bool = False
    prompts: str | None = None
    steps: int | None = None

    @property
    def from_first_release(self) -> bool:
        """Whether the request is rebuilt as that release ran it, with one shape and no task."""
        return not self.sample_every_class

    def max_examples(self, usual: int = EXAMPLES) -> int | None:
        return None if self.examples == "all" else self.examples or usual

    @property
    def lengths(self) -> list[dict[str, Any]]:
        """Lists the lengths that generation sweeps, from the shortest up."""
        phase, beams = self.phase or "both", self.beams or 1
        prompts = sorted(set(self.prompt_tokens or [TOKENS]))
        news = sorted(set(self.new_tokens or [1 if phase == "prefill" else TOKENS]))
        return [
            {"prompt_tokens": prompt, "new_tokens": new, "beams": beams, "phase": phase}
            for prompt, new in itertools.product(prompts, news)
        ]

    def flags_among(self, fields: Iterable[str]) -> list[str]:
        """Lists the flags of those fields that the user has set."""
        given = (name for name in fields if getattr(self, name) != getattr(Request, name))
        return [f"--{FLAGS.get(name, name).replace('_', '-')}" for name in given]


@dataclass(frozen=True, kw_only=True)
class Destination:
    """The hardware that an estimate is made for."""

    gpu: str | None = None
    memory_gb: float | None = None
    world_sizes: tuple[int, ...] = (1,)
    strategies: tuple[str, ...] | None = None
    time_operators: bool = False
    price_per_hour: float | None = None


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Results with the file that they came from. Only the caller, never a file, may trust code."""

    results: Results
    path: Path
    live: str | None = None
    allow_pickle: bool = False
    trust_remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class PlannedVariant:
    """A variant that gets rows on one device. `unavailable` says why they cannot run."""

    variant: str
    precision: Precision
    device: str
    calibrated: bool = False
    parallel_builds: bool = False
    shapes: Shapes = "fixed"
    unavailable: str | None = None
