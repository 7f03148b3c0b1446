"""Linear layers for decoding, with 16-bit activations. Exports hold this file.

A few rows on a GPU go to the kernels in `weight_only_kernel.py`. With more rows, arithmetic is the
limit, so one layer's weights at a time are widened for PyTorch's own product.
"""

import torch
from torch import Tensor, nn

MAX_ROWS, MAX_16_BIT_ROWS = 256, 8
# Several rows are summed in this many parts, which gives every multiprocessor some work.
PARTS = 4


class WeightOnlyLinear(nn.Module):
    """Has 16-bit weights, or 8-bit weights with a scale for each output."""

    weight: Tensor
    scale: Tensor | None

    def __init__(self, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("scale", scale)
        self.bias = bias

    @property
    def bytes_per_weight(self) -> float:
        return self.weight.itemsize

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        if not rows.is_cuda or len(rows) > (MAX_16_BIT_ROWS if self.scale is None else MAX_ROWS):
            out = self._wide_product(rows)
        else:
            parts = weight_only_product(rows, self.weight, self.scale)
            out = parts[0] if len(parts) == 1 else parts.sum(0).to(rows.dtype)
        return (out if self.bias is None else out + self.bias).view(*input.shape[:-1], -1)

    def _wide_product(self, rows: Tensor) -> Tensor:
        out = rows @ self.weight.to(rows.dtype).T
        return out if self.scale is None else (out * self.scale).to(rows.dtype)


class FourBitLinear(WeightOnlyLinear):
    """Has the levels, scales and centres that `gptq.quantize` gives.

    The low halves of a group's bytes hold its first weights, and the high halves the others.
    `scale` has a scale and a centre by group and output.
    """

    scale: Tensor

    def __init__(
        self, levels: Tensor, scales: Tensor, centres: Tensor, bias: Tensor | None
    ) -> None:
        low, high = levels.unflatten(1, (scales.shape[1], 2, -1)).unbind(2)
        pairs = torch.stack([scales.T, centres.T], 2).bfloat16().contiguous()
        super().__init__((low | high << 4).flatten(1), pairs, bias)

    @property
    def bytes_per_weight(self) -> float:
        return (self.weight.nbytes + self.scale.nbytes) / (2 * self.weight.numel())

    def _wide_product(self, rows: Tensor) -> Tensor:
        if rows.is_cuda:
            return rows @ widened_4_bits(self.weight, self.scale).to(rows.dtype).T
        packed = self.weight.unflatten(1, (len(self.scale), 1, -1))
        shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=rows.device)[:, None]
        scales, centres = self.scale.permute(2, 1, 0)[..., None, None].float()
        weight = ((packed >> shifts & 15).float() - 8) * scales + centres
        return rows @ weight.flatten(1).to(rows.dtype).T


def _parts_for(rows: Tensor, weight: Tensor, scale: Tensor | None = None) -> Tensor:
    if len(rows) == 1:
        return rows.new_empty(1, 1, len(weight))
    return rows.new_empty(PARTS, len(rows), len(weight), dtype=torch.float32)


@torch.library.custom_op("photofinish::weight_only_product", mutates_args=())
def weight_only_product(rows: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    """Return parts whose sum is the product. The compiler adds them up within its next kernel."""
    from .weight_only_kernel import product

    product(rows.contiguous(), weight, scale, parts := _parts_for(rows, weight))
    return parts


def _wide_like(weight: Tensor, scale: Tensor) -> Tensor:
    return scale.new_empty(len(weight), 2 * weight.shape[1])


@torch.library.custom_op("photofinish::widened_4_bits", mutates_args=())
def widened_4_bits(weight: Tensor, scale: Tensor) -> Tensor:
    from .weight_only_kernel import widen

    widen(weight, scale, out := _wide_like(weight, scale))
    return out


weight_only_product.register_fake(_parts_for)
widened_4_bits.register_fake(_wide_like)
