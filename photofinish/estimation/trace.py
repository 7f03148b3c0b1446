"""What is run on fake tensors, and what it leaves behind. These values cross between processes."""

import math
from dataclasses import dataclass, field
from typing import Any

from photofinish.scenarios.training.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What is estimated for. `capacity_bytes` is what tensors can have of its memory, if known."""

    kind: str
    capability: tuple[int, int] = (0, 0)
    capacity_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Outline:
    """A step that can be traced: `of` names its scenario, and `params` its shapes and optimizer."""

    of: str
    params: dict[str, Any]
    parameters: int
    fixed_batch_size: int | None


@dataclass(frozen=True, kw_only=True)
class Case:
    """With `timed`, each operator keeps what is needed to run it."""

    recipe: Recipe
    batch_size: int
    hardware: Hardware
    timed: bool = False


@dataclass(kw_only=True)
class Block:
    """An allocation. Times count operators, from 0 for what exists before the step.

    `unit` is the repeated block that `module` lies in, if any.
    """

    size: int
    category: str
    module: str = ""
    unit: str = ""
    born: float = 0
    died: float = math.inf


@dataclass(frozen=True, kw_only=True)
class Operator:
    """One kernel's work. `call` is a pickle from which it can be run, where that was asked for."""

    name: str
    phase: str
    flops: int
    traffic_bytes: int
    arithmetic: str
    attention: bool = False
    recomputed: bool = False
    call: bytes | None = None


@dataclass(frozen=True, kw_only=True)
class Trace:
    """`spans` has each phase's first and last time, and `repeats` how often it runs if not once.

    `guessed` says why the real step may take another course, if it may.
    """

    blocks: list[Block]
    operators: list[Operator]
    spans: dict[str, tuple[float, float]]
    parameters: int
    attention: list[str]
    guessed: str | None
    repeats: dict[str, int] = field(default_factory=dict)
