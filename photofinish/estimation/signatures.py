"""Reduces an operator's arguments to the few facts that decide which kernel runs, and how well."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from photofinish.estimation.trace import Signature

Arguments = dict[str, Any]
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv"}
REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "argmax", "var", "var_mean", "std"}
REDUCTIONS |= {"linalg_vector_norm", "logsumexp", "cumsum", "all", "any"}


def signature_of(
    func: Any, given: Arguments, read: Sequence[Tensor], written: Sequence[Tensor]
) -> Signature:
    """Describes an operator from its named arguments and the tensors that it reads and writes."""
    name = func.overloadpacket.__name__
    largest = max([*read, *written], key=Tensor.numel)
    if name in PRODUCTS:
        return _product(*read[-2:])
    if name.startswith("convolution"):
        return _convolution(given, given.get("grad_output", written[0]))
    if name.startswith("_scaled_dot_product_"):
        return _attention(given)
    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_amp_foreach")):
        count = len(next(each for each in given.values() if isinstance(each, list | tuple)))
        return Signature("optimizer", "", (sum(map(Tensor.numel, written)), count))
    if name in REDUCTIONS or "softmax" in name:
        return _reduction(largest, given.get("dim"))
    if "normalized_shape" in given:
        return _reduction(largest, range(-len(given["normalized_shape"]), 0))
    if largest.dim() > 1 and ("batch_norm" in name or "group_norm" in name):
        # Only a batch norm that trains has to find its statistics.
        setting = given.get("group", given.get("training", given.get("train", True)))
        return _by_channel("norm", largest, int(setting or 0))
    if largest.dim() > 2 and ("pool" in name or "upsample" in name):
        return _by_channel("pooling", largest, math.prod(given.get("kernel_size", [0])))
    return _elementwise(read, written[0])


def _product(left: Tensor, right: Tensor) -> Signature:
    layout = "".join("n" if each.stride(-1) == 1 else "t" for each in (left, right))
    *batch, rows, depth = left.shape
    columns = right.shape[-1] if right.dim() > 1 else 1
    outputs = math.prod(batch) * rows * columns
    return Signature("product", layout, (outputs, math.prod(batch), rows, columns, depth))


def _convolution(given: Arguments, output: Tensor) -> Signature:
    image, weight, groups = given["input"], given["weight"], given["groups"]
    channels_last = _is_channels_last(image) or _is_channels_last(weight)
    words = [f"{image.dim() - 2}d", "nhwc" if channels_last else "nchw"]
    words += ["transposed"] if given["transposed"] else []
    words += ["dilated"] if max(given["dilation"]) > 1 else []
    needs_input, _, has_bias = given.get("output_mask", (True, True, given.get("bias") is not None))
    words += ["bias"] if has_bias else []
    words += [] if needs_input else ["first"]
    sizes = (
        *(output.numel(), len(image), image.shape[1], output.shape[1], image.shape[1] // groups),
        *(math.prod(output.shape[2:]), math.prod(weight.shape[2:]), max(given["stride"])),
    )
    family = "depthwise" if groups == image.shape[1] > 1 else "convolution"
    return Signature(family, " ".join(words + ["grouped"] * (1 < groups < image.shape[1])), sizes)


def _attention(given: Arguments) -> Signature:
    query, key = given["query"], given["key"]
    settings = {
        "causal": given.get("is_causal"),
        "mask": given.get("attn_bias", given.get("attn_mask")) is not None,
        "dropout": given.get("dropout_p"),
        "shared": query.shape[1] != key.shape[1],
    }
    heads, (queries, width) = math.prod(query.shape[:-2]), query.shape[-2:]
    layout = " ".join(word for word, is_set in settings.items() if is_set)
    return Signature("attention", layout, (heads * queries, heads, queries, key.shape[-2], width))


def _reduction(tensor: Tensor, dims: Any) -> Signature:
    """A kernel that reduces along the innermost dimension differs from one that reduces across."""
    listed = [dims] if isinstance(dims, int) else dims or range(tensor.dim())
    reduced = {each % tensor.dim() for each in listed} if tensor.dim() else set()
    length = math.prod(tensor.shape[each] for each in reduced)
    layout = "inner" if _innermost(tensor) in reduced else "outer"
    sizes = tensor.numel(), length, tensor.numel() // max(length, 1), _run_length(tensor)
    return Signature("reduction", layout, sizes)


def _by_channel(family: str, tensor: Tensor, setting: int) -> Signature:
    sizes = tensor.numel(), *tensor.shape[:2], math.prod(tensor.shape[2:]), setting
    return Signature(family, "nhwc" if _is_channels_last(tensor) else "nchw", sizes)


def _elementwise(read: Sequence[Tensor], output: Tensor) -> Signature:
    """Only operands of one type and layout are read in vectors. Others need index arithmetic."""
    tensors = [each for each in (*read, output) if each.numel() > 1]
    whole = [each for each in tensors if each.shape == output.shape and 0 not in each.stride()]
    settings = {
        "broadcast": len(whole) < len(tensors),
        "permuted": len(set(map(_innermost, whole))) > 1,
        "strided": len(set(map(_strides, whole))) > 1 or not all(map(_is_dense, whole)),
        "cast": len({each.dtype for each in tensors} - {torch.bool}) > 1,
    }
    layout = " ".join(word for word, is_set in settings.items() if is_set)
    run = min(map(_run_length, whole), default=1)
    return Signature("elementwise", layout, (output.numel(), len(tensors), output.dim(), run))


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tuple(step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def _innermost(tensor: Tensor) -> int:
    """Returns the dimension whose neighbours lie closest in memory."""
    moving = (each for each in range(tensor.dim()) if tensor.shape[each] > 1)
    return min(moving, key=lambda each: tensor.stride(each) or math.inf, default=0)


def _run_length(tensor: Tensor) -> int:
    return tensor.shape[_innermost(tensor)] if tensor.dim() else 1


def _is_dense(tensor: Tensor) -> bool:
    ends = ((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return 1 + sum(ends) == tensor.numel()


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 3 and tensor.stride(1) == 1 and not tensor.is_contiguous()
