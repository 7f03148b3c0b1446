"""Helpers for building: the facts that are stored beside an artifact, and trial runs."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from photofinish.errors import is_out_of_memory
from photofinish.interfaces import Inputs
from photofinish.quality.distances import outputs_agree

FACTS_FILE = "facts.json"
REWRITE_TOLERANCE = 1e-4


def write_facts(folder: Path, facts: dict[str, Any]) -> None:
    (folder / FACTS_FILE).write_text(json.dumps(facts))


def read_facts(folder: Path) -> dict[str, Any]:
    return json.loads((folder / FACTS_FILE).read_text())


def call_on_copy(module: Callable[..., Sequence[Any]], inputs: Inputs) -> Sequence[Any]:
    """Call a module on copies of the inputs, since it may change them in place."""
    return module(*[tensor.clone() for tensor in inputs.values()])


def outputs_match(
    trial: Callable[[], Sequence[Any]], original: Callable[[], Sequence[Any]]
) -> bool:
    """Return whether a model and an FP32 rewrite of it both run, and give the same outputs."""
    try:
        pairs = [
            (_as_array(ours), _as_array(theirs))
            for ours, theirs in zip(trial(), original(), strict=True)
        ]
    except Exception as error:
        # Running out of memory or disk says nothing about the model, and a False would be cached.
        if is_out_of_memory(error) or isinstance(error, OSError):
            raise
        return False
    return all(outputs_agree(ours, theirs, REWRITE_TOLERANCE) for ours, theirs in pairs)


def _as_array(output: Any) -> np.ndarray:
    return torch.as_tensor(output).double().numpy(force=True)
