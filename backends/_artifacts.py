"""What any backend needs while it builds: facts kept beside an artifact, and a trial run."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from photofinish.errors import is_out_of_memory

FACTS_FILE = "facts.json"


def write_facts(folder: Path, facts: dict[str, Any]) -> None:
    (folder / FACTS_FILE).write_text(json.dumps(facts))


def read_facts(folder: Path) -> dict[str, Any]:
    return json.loads((folder / FACTS_FILE).read_text())


def outputs_match(
    trial: Callable[[], Sequence[Any]], original: Callable[[], Sequence[Any]]
) -> bool:
    """Whether a model and an FP32 rewrite of it both run, and give the same outputs."""
    try:
        pairs = [
            (torch.as_tensor(ours).double(), torch.as_tensor(theirs).double())
            for ours, theirs in zip(trial(), original(), strict=True)
        ]
    except Exception as error:
        # A shortage says nothing about the model, and the answer is cached.
        if is_out_of_memory(error) or isinstance(error, OSError):
            raise
        return False
    return all(a.shape == b.shape and (a - b).norm() <= 1e-4 * b.norm() for a, b in pairs)
