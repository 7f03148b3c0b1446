"""Two stacks of identical layers, of which the second does 15% more work."""

from torch import nn

SHAPES = {"cpu": (64, 32, 32), "cuda": (64, 512, 512)}


def twenty() -> nn.Module:
    return _stack(20)


def twenty_three() -> nn.Module:
    return _stack(23)


def _stack(depth: int) -> nn.Module:
    layers = [nn.Conv2d(64, 64, 3, padding=1, bias=False) for _ in range(depth)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    return nn.Sequential(*layers)
