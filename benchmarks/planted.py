"""Models that each have one known bottleneck. Each row of their input has 8 numbers."""

import time

import torch
from torch import Tensor, nn

from photofinish import Examples, Model

WIDTH = 2048


class Between(nn.Module):
    """A model with small inputs and outputs, so that only its `middle` layers take time."""

    def __init__(self, *middle: nn.Module, width: int = WIDTH) -> None:
        super().__init__()
        self.first, self.middle = nn.Linear(8, width), nn.Sequential(*middle)

    def forward(self, x: Tensor) -> Tensor:
        return self.middle(self.first(x)).mean(1)


def slow_loader() -> Model:
    """Build a model whose examples each take 2 ms to fetch, as from a slow disk."""

    def fetch(items: list[Tensor]) -> dict[str, Tensor]:
        time.sleep(0.002 * len(items))
        return {"x": torch.stack(items)}

    examples = Examples(name="slow rows", items=list(torch.randn(256, 4, 8)))
    return Model(module=tiny(), task="tensor", preprocess=fetch, examples=examples)


def tiny() -> nn.Module:
    return Between(*(each for _ in range(6) for each in (nn.Linear(16, 16), nn.ReLU())), width=16)


def products() -> nn.Module:
    return Between(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))


def element_wise() -> nn.Module:
    return Between(*(each for _ in range(6) for each in (nn.Hardtanh(), nn.LeakyReLU())))


def many_weights() -> nn.Module:
    return Between(*(nn.Linear(2 * WIDTH, 2 * WIDTH) for _ in range(6)), width=2 * WIDTH)
