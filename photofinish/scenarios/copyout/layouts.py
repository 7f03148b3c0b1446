"""What an all-gather leaves in its flat buffer, and the methods that can copy it out."""

import fnmatch
import itertools
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from photofinish.errors import InputError
from photofinish.request import Request

CEILING = "plain-copy"
METHODS = (CEILING, "per-parameter", "split-cat", "foreach", "fused", "triton")
WORLD_SIZES = (8, 128, 1024)
# The types that the parameters take in turn.
DTYPES = {"bf16": ("bfloat16",), "mixed": ("bfloat16", "float32", "uint8")}
ITEM_BYTES = {"bfloat16": 2, "float32": 4, "uint8": 1}
# By the number of parameters. Any other number gets `USUAL_GB`, and a CPU the least.
TOTALS_GB = {3: 0.035, 9: 0.4, 50: 0.2, 54: 1.0, 150: 2.25}
USUAL_GB = 0.4
# The largest made-up parameter is up to this many times the smallest.
SPREAD = 64
SHARD_MULTIPLE = 8


@dataclass(frozen=True, kw_only=True)
class Layout:
    """One rank's share of each parameter: its elements and their type."""

    shards: tuple[tuple[int, str], ...]
    world_size: int
    dtypes: str
    block: str | None = None

    @property
    def shard_bytes(self) -> list[int]:
        return [count * ITEM_BYTES[dtype] for count, dtype in self.shards]

    @property
    def bytes(self) -> int:
        return sum(self.shard_bytes) * self.world_size

    @property
    def params(self) -> dict[str, Any]:
        count, small = len(self.shards), self.bytes < 1e5
        size = f"{self.bytes / 1e3:.3g} kB" if small else f"{self.bytes / 1e9:.3g} GB"
        words = [self.block, f"{count} parameters", f"{self.world_size} ranks", self.dtypes, size]
        return {
            "layout": ", ".join(filter(None, words)),
            "parameters": count,
            "world_size": self.world_size,
            "dtypes": self.dtypes,
        }


def methods_for(request: Request) -> list[str]:
    """Lists the methods that the request asks for, with the plain copy first."""
    chosen = [CEILING]
    for pattern in request.backends or ["all"]:
        if not (found := fnmatch.filter(METHODS, pattern.lower().replace("all", "*"))):
            raise InputError(f"there is no method {pattern!r}; choose from {', '.join(METHODS)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def made_up(request: Request, device: str) -> list[Layout]:
    def totals_gb(count: int) -> Sequence[float]:
        usual = min(TOTALS_GB.values()) if device == "cpu" else TOTALS_GB.get(count, USUAL_GB)
        return request.totals_gb or [usual]

    found = (
        _made_up(count, total_gb, world_size, dtypes)
        for count in request.parameters or TOTALS_GB
        for total_gb in totals_gb(count)
        for world_size, dtypes in _sweep(request)
    )
    return _distinct(list(found))


def check_leaves_shapes_to(model: str, request: Request) -> None:
    if flags := request.flags_among(["parameters", "totals_gb"]):
        raise InputError(f"{model} gives the shapes, so leave out {', '.join(flags)}")


def of_blocks(blocks: Mapping[str, Sequence[Sequence[int]]], request: Request) -> list[Layout]:
    """Makes a layout from each block's shapes, padded as FSDP does until the ranks divide them.

    Among mixed types, a matrix has 16 bits and anything smaller 32.
    """

    def shard(shape: Sequence[int], world_size: int, dtypes: str) -> tuple[int, str]:
        first, *rest = shape or [1]
        dtype = "float32" if dtypes == "mixed" and not rest else "bfloat16"
        return math.ceil(first / world_size) * math.prod(rest), dtype

    return [
        Layout(
            shards=tuple(shard(shape, world_size, dtypes) for shape in shapes),
            world_size=world_size,
            dtypes=dtypes,
            block=block,
        )
        for block, shapes in blocks.items()
        for world_size, dtypes in _sweep(request)
    ]


def _sweep(request: Request) -> list[tuple[int, str]]:
    world_sizes = dict.fromkeys(request.world_sizes or WORLD_SIZES)
    return list(itertools.product(world_sizes, request.dtypes or DTYPES))


def _distinct(layouts: Sequence[Layout]) -> list[Layout]:
    return list({each.params["layout"]: each for each in layouts}.values())


def _made_up(count: int, total_gb: float, world_size: int, dtypes: str) -> Layout:
    draw = random.Random(count).random
    weights = [SPREAD ** draw() for _ in range(count)]
    unit = total_gb * 1e9 / world_size / sum(weights) / SHARD_MULTIPLE
    shards = tuple(
        (max(round(weight * unit / ITEM_BYTES[dtype]), 1) * SHARD_MULTIPLE, dtype)
        for weight, dtype in zip(weights, itertools.cycle(DTYPES[dtypes]))
    )
    return Layout(shards=shards, world_size=world_size, dtypes=dtypes)
