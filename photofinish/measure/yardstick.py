"""A fixed piece of work, timed between a CPU row's rounds, that shows how fast the machine was."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from photofinish.measure.clock import Outputs

SIDE = 384


class Product:
    """One FP32 matrix product. Changing it would spoil every comparison with an older file."""

    scored_batches = 0

    def __init__(self) -> None:
        self.ran: dict[str, Any] = {}
        self._matrix, self._product = torch.rand(SIDE, SIDE), torch.empty(SIDE, SIDE)

    def stage(self, batches: Iterable[int]) -> None:
        pass

    def step(self) -> None:
        torch.mm(self._matrix, self._matrix, out=self._product)

    def wait(self) -> None:
        pass

    def outputs(self) -> Outputs:
        return [self._product.numpy()]


@contextlib.contextmanager
def open_workload(artifact: Path) -> Iterator[Product]:
    yield Product()
