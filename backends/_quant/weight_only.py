"""Linear layers with INT8 or FP8 weights and 16-bit activations, for text generation.

Decoding is limited by reading the weights, so smaller weights make it faster. torchao has such
layers too, and `scaled_linear.py` says why we do not depend on it. On a GPU these layers use the
kernels in `weight_only_kernel.py`, which multiply INT8 weights by a single row without converting
them.
"""

import torch
from torch import Tensor, nn

from photofinish import Layer

from .layer_calibration import MAX_MAGNITUDE, to_8_bits

# With more rows than this, arithmetic is the limit, and converting the weights first costs little.
MAX_ROWS = 256


def to_weight_only(layer: Layer, precision: str) -> nn.Module | None:
    """Return the 8-bit replacement for a layer, or None for the output layer.

    The output layer's errors would go straight into the logits, and its weight is often shared.
    """
    return None if layer.is_output else WeightOnlyLinear(layer.linear, precision)


class WeightOnlyLinear(nn.Module):
    weight: Tensor
    scale: Tensor

    def __init__(self, linear: nn.Linear, precision: str) -> None:
        super().__init__()
        weight = linear.weight.float()
        scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / MAX_MAGNITUDE[precision]
        self.register_buffer("weight", to_8_bits(weight / scale, precision))
        self.register_buffer("scale", scale.squeeze(1))
        self.bias = linear.bias

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        if rows.is_cuda and len(rows) <= MAX_ROWS:
            out = weight_only_product(rows, self.weight, self.scale)
        else:
            out = (rows @ self.weight.to(rows.dtype).T * self.scale).to(rows.dtype)
        return (out if self.bias is None else out + self.bias).view(*input.shape[:-1], -1)


@torch.library.custom_op("photofinish::weight_only_product", mutates_args=())
def weight_only_product(rows: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    from .weight_only_kernel import product

    return product(rows.contiguous(), weight, scale)


weight_only_product.register_fake(lambda rows, weight, _: rows.new_empty(len(rows), len(weight)))
