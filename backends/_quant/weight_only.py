"""Converts a language model's linear layers to 16-, 8- or 4-bit weights, for decoding on a GPU.

Decoding is limited by reading the weights, so smaller weights make it faster. torchao has such
layers too, and `scaled_linear.py` says why we do not depend on it.
"""

from collections import Counter

from torch import nn

from photofinish import Layer

from . import gptq
from .layer_calibration import MAX_MAGNITUDE, to_8_bits
from .weight_only_layers import FourBitLinear, WeightOnlyLinear

GROUP_SIZES = (128, 64, 32)


def to_weight_only(layer: Layer, precision: str, counts: Counter[str]) -> nn.Module:
    """Return a layer's replacement, and count the way in which it was rounded.

    The output layer keeps its 16 bits. Its errors would go straight into the logits, and its weight
    is often shared. A layer whose inputs fit no group gets 8 bits in place of 4.
    """
    linear = layer.linear
    if layer.is_output or precision in ("bf16", "fp16"):
        return WeightOnlyLinear(linear.weight.detach(), None, linear.bias)
    weight = linear.weight.float()
    group = next((each for each in GROUP_SIZES if linear.in_features % each == 0), None)
    if precision == "int4" and group:
        hessian = gptq.hessian_of(layer.inputs())
        counts["int4, nearest" if hessian is None else "int4, GPTQ"] += 1
        return FourBitLinear(*gptq.quantize(weight, group, hessian), linear.bias)
    kind = "int8" if precision == "int4" else precision
    counts[f"{kind}, nearest"] += 1
    scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / MAX_MAGNITUDE[kind]
    return WeightOnlyLinear(to_8_bits(weight / scale, kind), scale.squeeze(1), linear.bias)
