"""Linear layers whose weights alone are INT8 or FP8, since decoding waits on reading them."""

import torch
from torch import Tensor, nn

from photofinish import Layer

from .layer_calibration import LARGEST, to_8_bits

# With more rows than this the products bind, and widening the weights first costs little.
MAX_ROWS = 256


def narrowed(layer: Layer, precision: str) -> nn.Module | None:
    """The output layer stays: its errors go straight into the logits, and it is often shared."""
    return None if layer.is_output else WeightOnlyLinear(layer.linear, precision)


class WeightOnlyLinear(nn.Module):
    weight: Tensor
    scale: Tensor

    def __init__(self, linear: nn.Linear, precision: str) -> None:
        super().__init__()
        weight = linear.weight.float()
        scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / LARGEST[precision]
        self.register_buffer("weight", to_8_bits(weight / scale, precision))
        self.register_buffer("scale", scale.squeeze(1))
        self.bias = linear.bias

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        if rows.is_cuda and len(rows) <= MAX_ROWS:
            out = narrow_product(rows, self.weight, self.scale)
        else:
            out = (rows @ self.weight.to(rows.dtype).T * self.scale).to(rows.dtype)
        return (out if self.bias is None else out + self.bias).view(*input.shape[:-1], -1)


@torch.library.custom_op("photofinish::narrow_product", mutates_args=())
def narrow_product(rows: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    from .weight_only_kernel import product

    return product(rows.contiguous(), weight, scale)


narrow_product.register_fake(lambda rows, weight, _: rows.new_empty(len(rows), len(weight)))
