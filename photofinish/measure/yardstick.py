"""A fixed piece of work, timed between a CPU row's rounds, that shows how fast the machine was."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from photofinish.measure.ceilings import Repeated

SIDE = 384


@contextlib.contextmanager
def open_workload(artifact: Path) -> Iterator[Repeated]:
    """Opens one FP32 matrix product. Changing it would spoil comparisons with older files."""
    matrix, product = torch.rand(SIDE, SIDE), torch.empty(SIDE, SIDE)
    yield Repeated(lambda: torch.mm(matrix, matrix, out=product), torch.device("cpu"))
