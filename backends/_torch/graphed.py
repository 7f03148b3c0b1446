"""Replays a tuned module from CUDA graphs. Rows call this, and exports hold its source."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from photofinish import Target
from photofinish.interfaces import Function, Inputs

from .._common.artifacts import read_facts
from .._common.cuda import capture, per_shape
from .._common.loaders import CAPTURE, module_loader
from . import packing
from .packing import Packed, capture_packed


def graphed(
    tuned: Any, examples: Sequence[Inputs], packed: bool, wrap: Callable[[Any], Any] | None = None
) -> Function:
    """Capture the module for each example's shape, after passing it to `wrap`."""
    module = Packed(tuned.module, list(examples[0])) if packed else tuned.module
    forward, record = wrap(module) if wrap else module, capture_packed if packed else capture
    return per_shape(lambda each: record(forward, tuned.buffers_for(each)), examples)


def graphed_loader(
    artifact: Path, target: Target, folder: Path, setup: str = "", wrap: str = "None"
) -> str:
    """Return the source of a loader that runs `setup`, and then `graphed` with `wrap`."""
    packed = read_facts(artifact).get("packed", False)
    body = f"{setup}\nreturn graphed(module, [tensors], packed={packed}, wrap={wrap})"
    helpers = (*CAPTURE, *(packing.EXPORTED if packed else ()), graphed)
    return "import bisect\n" * packed + module_loader(artifact, target, folder, body, *helpers)
