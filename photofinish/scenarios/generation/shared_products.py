"""Lets layers that read one input share a matrix product."""

from typing import Any

from torch import Tensor, nn


class SharedProduct(nn.Module):
    """A merged product, which holds its output while its slices are being read."""

    def __init__(self, product: nn.Module) -> None:
        super().__init__()
        self.product = product
        self.output: Any = None


class ProductSlice(nn.Module):
    """One layer's columns of a product, which the first slice computes and the last frees."""

    def __init__(
        self, shared: SharedProduct, start: int, stop: int, width: int, like: Tensor
    ) -> None:
        super().__init__()
        self.shared = shared
        self.start, self.stop, self.last = start, stop, stop == width
        # Some models ask a layer's weight which type their activations should have.
        self.weight = like

    def forward(self, input: Tensor) -> Tensor:
        if self.start == 0 and self.last:
            return self.shared.product(input)
        whole = self.shared.output if self.start else self.shared.product(input)
        self.shared.output = None if self.last else whole
        return whole[..., self.start : self.stop]
