"""A dynamic INT8 linear layer that tolerates a language model's outliers.

PyTorch's own dynamic layer has one scale for all of its input, and a few very large channels then
take the whole range. That ruins distilgpt2's perplexity at its output layer. This layer uses
PyTorch's kernel, but scales each token by itself and keeps those channels in FP32.
"""

import torch
from torch import Tensor, nn

from photofinish.interfaces import Layer

# An input channel this many times the median would take all of an activation's 8 bits.
OUTLIER_FACTOR = 8
MAX_OUTLIERS = 16
# Without VNNI, sums of two full 8-bit products saturate. An export asks its own CPU.
SEVEN_BITS = not torch.cpu._is_vnni_supported()


class DynamicLinear(nn.Module):
    """A linear layer with one weight scale per output, and one activation scale per token.

    The few largest input channels stay in FP32.
    """

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        weight, sizes = layer.linear.weight.detach(), layer.input_sizes
        largest = sizes.topk(min(MAX_OUTLIERS, len(sizes) // 8))
        self.outliers = largest.indices[largest.values > OUTLIER_FACTOR * sizes.median()]
        self.outlier_weight = weight[:, self.outliers].T.contiguous()
        self.bias = None if layer.linear.bias is None else layer.linear.bias.detach().clone()
        weight = weight.index_fill(1, self.outliers, 0)
        scales = (weight.abs().amax(1) / 127).clamp(min=1e-12).double()
        zeros = torch.zeros(len(weight), dtype=torch.int64)
        rounded = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
        self.packed = torch.ops.quantized.linear_prepack(rounded, None)

    def forward(self, input: Tensor) -> Tensor:
        rows = whole = input.reshape(-1, input.shape[-1])
        if len(self.outliers):
            rows = rows.index_fill(1, self.outliers, 0)
        if len(rows) == 1:
            out = self._product(rows)
        else:
            sizes = rows.abs().amax(1, keepdim=True).clamp_(min=1e-12)
            out = self._product(rows / sizes).mul_(sizes)
        if len(self.outliers):
            out.addmm_(whole.index_select(1, self.outliers), self.outlier_weight)
        if self.bias is not None:
            out.add_(self.bias)
        return out.view(*input.shape[:-1], -1)

    def _product(self, rows: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic(rows, self.packed, SEVEN_BITS)
