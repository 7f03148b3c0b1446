"""The values that describe a step to trace, and the trace that results. They cross processes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from photofinish.scenarios.training.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The device that an estimate is for.

    `capacity_bytes` is the memory that tensors can use, if that is known.
    """

    kind: str
    capability: tuple[int, int] = (0, 0)
    capacity_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Outline:
    """What the parent knows about a step that a worker can trace.

    `params` go into the step's rows. `precision_names` has the precisions that those rows spell
    differently from a recipe.
    """

    params: dict[str, Any]
    parameters: int
    fixed_batch_size: int | None
    precision_names: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Case:
    """The settings of one trace. With `timed`, each operator keeps what is needed to run it."""

    recipe: Recipe
    batch_size: int
    hardware: Hardware
    timed: bool = False


@dataclass(kw_only=True)
class Block:
    """One allocation.

    `born` and `died` count operators, and are 0 for what exists before the step. `unit` is the
    repeated block, such as a transformer layer, that `module` lies in, if any.
    """

    size: int
    category: str
    module: str = ""
    unit: str = ""
    born: float = 0
    died: float = math.inf


class Signature(NamedTuple):
    """What decides an operator's kernel.

    `layout` has a word for each setting. The family says what `sizes` are; the first counts the
    elements that the kernel spreads over the GPU.
    """

    family: str
    layout: str
    sizes: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Operator:
    """One kernel's work. In a `timed` case, `call` is a pickle from which it can be run.

    `dispatches` counts it and the operators just before it that launch nothing, such as views.
    With `waits`, the host has read a value before it, and so has waited for the device.
    """

    name: str
    phase: str
    flops: int
    traffic_bytes: int
    arithmetic: str
    signature: Signature
    recomputed: bool = False
    dispatches: int = 1
    waits: bool = False
    call: bytes = b""


@dataclass(frozen=True, kw_only=True)
class Trace:
    """The allocations and operators of one step.

    `spans` has each phase's first and last time, and `repeats` says how often a phase runs if not
    once. `guessed` says why the real step may take another path, if it may. With `steps_overlap`,
    the host starts the next step before the device has finished this one. `transfer_bytes` are
    copied from the host at the start of each step.
    """

    blocks: list[Block]
    operators: list[Operator]
    spans: dict[str, tuple[float, float]]
    parameters: int
    attention: list[str]
    guessed: str | None
    repeats: dict[str, int] = field(default_factory=dict)
    steps_overlap: bool = False
    transfer_bytes: int = 0
