"""Chooses the attention kernel that a GPU would use, which PyTorch can do only on a real GPU.

The rules are those of aten/src/ATen/native/transformers/cuda/sdp_utils.cpp, for dense inputs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
HALF_TYPES = (torch.float16, torch.bfloat16)
MASK_ALIGNMENT = 8


def kernel_for(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    capability: tuple[int, int],
) -> str:
    parts = (query, key, value)
    if any(each.dim() != 4 or each.stride(-1) != 1 or len(each) != len(query) for each in parts):
        return "math"
    width, value_width, allowed = query.shape[-1], value.shape[-1], torch.backends.cuda
    is_half = query.dtype in HALF_TYPES and capability >= (8, 0)
    cudnn = (
        capability in ((9, 0), (10, 0), (10, 3))
        and max(width, value_width) <= (256 if capability == (9, 0) else 128)
        and not (width % 8 or value_width % 8)
        and key.shape[2] > 1
        and not (mask is not None and mask.requires_grad)
    )
    if is_half and cudnn and allowed.cudnn_sdp_enabled():
        return "cudnn"
    square = not is_causal or query.shape[2] == key.shape[2]
    plain = mask is None and square and width == value_width <= 256
    if is_half and plain and allowed.flash_sdp_enabled():
        return "flash"
    takes_heads = query.shape[1] == key.shape[1] or torch.__version__ >= "2.14"
    takes_type = query.dtype in (torch.float32, torch.float16) or is_half
    aligned = not any(each * query.itemsize % 16 for each in (width, value_width))
    efficient = takes_heads and takes_type and aligned and allowed.mem_efficient_sdp_enabled()
    return "efficient" if efficient else "math"


@contextlib.contextmanager
def as_on(capability: tuple[int, int]) -> Iterator[set[str]]:
    """Replaces the attention operator in the dispatcher, and yields the set of kernels chosen."""
    chosen: set[str] = set()

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        chosen.add(kernel := kernel_for(query, key, value, attn_mask, is_causal, capability))
        parts, scale = (query, key, value), options.get("scale")
        bias = attn_mask
        if bias is not None and bias.dtype == torch.bool:
            bias = torch.where(bias, 0.0, query.new_full((), -torch.inf))
        if kernel == "math":
            return aten._scaled_dot_product_attention_math(
                *parts, bias, dropout_p, is_causal, **options
            )[0]
        if kernel == "flash":
            return aten._scaled_dot_product_flash_attention(
                *parts, dropout_p, is_causal, scale=scale
            )[0]
        if bias is not None and kernel == "efficient":
            bias = _aligned(bias).expand(*query.shape[:3], key.shape[2])
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in parts)
        fused = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
        return fused(*parts, bias, needs_gradient, dropout_p, is_causal, scale=scale)[0]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", attention, "AutogradCUDA")
        yield chosen


def _aligned(bias: Tensor) -> Tensor:
    if not any(stride % MASK_ALIGNMENT for stride in bias.stride()[:-1]) and bias.stride(-1) == 1:
        return bias
    length = bias.shape[-1]
    return functional.pad(bias, (0, MASK_ALIGNMENT - length % MASK_ALIGNMENT))[..., :length]
