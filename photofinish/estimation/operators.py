"""Counts an operator's arithmetic and traffic, and the extra memory that its kernel takes."""

import math
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import flop_registry

from photofinish.estimation.signatures import PRODUCTS, signature_of
from photofinish.estimation.trace import Hardware, Operator
from photofinish.estimation.values import tensors_of, value_of
from photofinish.results.schema import MB

ARITHMETIC = {torch.float16: "fp16", torch.bfloat16: "bf16"}
NO_KERNEL = {"_unsafe_view", "_local_scalar_dense", "lift_fresh", "is_same_size", "resize_"}
# These operators read only the elements that they return.
LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward", "nll_loss_backward"}
OVERWRITES = {"copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_"}


@dataclass(frozen=True)
class Shape:
    """Describes a tensor argument. Integers keep any known `value`, since they are indices."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool
    value: Any


def by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (each.name for each in func._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def is_attention(func: Any) -> bool:
    return func.__name__.startswith("_scaled_dot_product_")


def describe(
    func: Any, arguments: Any, result: Any, hardware: Hardware, timed: bool, **when: Any
) -> Operator | None:
    """Describes an operator's work. Returns None if it launches no kernel on the device."""
    name, given = func.overloadpacket.__name__, by_name(func, *arguments)
    if func.is_view or torch.Tag.inplace_view in func.tags or name in NO_KERNEL or "empty" in name:
        return None
    changed = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    written = tensors_of([given.get(each) for each in changed] if changed else result)
    if not any(each.device.type == hardware.kind and each.numel() for each in written):
        return None
    unread = changed if name in OVERWRITES else ["out"]
    read = tensors_of([value for key, value in given.items() if key not in unread])
    read_bytes, written_bytes = (sum(map(_distinct_bytes, each)) for each in (read, written))
    if name in LOOKUPS:
        read_bytes = min(read_bytes, written_bytes * (name != "nll_loss_backward"))
    elif name.endswith("_like") or name.startswith("new_"):
        read_bytes = 0
    elif "batch_norm" in name and given.get("training", given.get("train", True)):
        # The input is read once for the statistics, and once more to apply them.
        read_bytes *= 2
    arithmetic = _arithmetic(func, next(iter(read), written[0]), hardware)
    return Operator(
        name=name,
        flops=_flops(func, arguments, result, given),
        traffic_bytes=read_bytes
        + written_bytes
        + 2 * workspace_bytes(func, arguments, result, hardware),
        arithmetic=arithmetic,
        signature=signature_of(func, given, read, written),
        call=pickle.dumps((str(func), tree_map(_shape, arguments), arithmetic)) if timed else b"",
        **when,
    )


def workspace_bytes(func: Any, arguments: Any, result: Any, hardware: Hardware) -> int:
    """Returns the size of cuDNN's workspace for a convolution.

    Tensor cores need channels-last operands, so cuDNN copies any others into that layout and back.
    """
    if hardware.kind != "cuda" or not func.__name__.startswith("convolution"):
        return 0
    given = by_name(func, *arguments)
    image, weight = given["input"], given["weight"]
    if given["groups"] > 1 or _arithmetic(func, image, hardware) == "fp32":
        return 0
    output = given.get("grad_output", result)
    if image.dim() != 4 or output.is_contiguous(memory_format=torch.channels_last):
        return 0
    # A 1×1 convolution with stride 1 is a plain matrix product in any layout.
    plain = math.prod(weight.shape[2:]) == 1 and set(given["stride"]) == {1}
    return 0 if plain else image.nbytes + weight.nbytes + output.nbytes


def library_bytes(func: Any, hardware: Hardware) -> int:
    """Returns the size of cuBLAS's workspace. The forward and backward threads each keep one."""
    if hardware.kind != "cuda" or func.overloadpacket.__name__ not in PRODUCTS:
        return 0
    return 32 * MB if hardware.capability >= (9, 0) else 8 * MB + 128 * 1024


def _flops(func: Any, arguments: Any, result: Any, given: dict[str, Any]) -> int:
    """Counts an operator's FLOPs, with PyTorch's counter where that is right.

    That counter has no formula for a CPU's attention, and counts causal attention in full.
    """
    if is_attention(func):
        (*rows, width), (*_, keys, value_width) = given["query"].shape, given["value"].shape
        flops = 2 * math.prod(rows) * keys * (width + value_width)
        return (
            flops
            * (2 if "backward" in func.__name__ else 1)
            // (2 if given.get("is_causal") else 1)
        )
    formula = flop_registry.get(func.overloadpacket)
    flops = formula(*arguments[0], **arguments[1], out_val=result) if formula else 0
    if func.__name__.startswith("convolution_backward") and not given["transposed"]:
        # PyTorch's formula for the weights' gradient ignores groups.
        flops = 2 * given["grad_output"].numel() * given["weight"][0].numel()
        return flops * sum(given["output_mask"][:2])
    return flops


def _arithmetic(func: Any, first: Tensor, hardware: Hardware) -> str:
    if first.dtype == torch.bfloat16 and hardware.kind == "cuda" and hardware.capability < (8, 0):
        return "fp32"
    if first.dtype in ARITHMETIC:
        return ARITHMETIC[first.dtype]
    convolves = func.__name__.startswith("convolution")
    if not (convolves or is_attention(func) or func.overloadpacket.__name__ in PRODUCTS):
        return "fp32"
    allowed = (
        torch.backends.cudnn.allow_tf32 if convolves else torch.backends.cuda.matmul.allow_tf32
    )
    return "tf32" if allowed and hardware.capability >= (8, 0) else "fp32"


def _distinct_bytes(tensor: Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize


def _shape(item: Any) -> Any:
    if not isinstance(item, Tensor):
        return item
    value = None if item.is_floating_point() else value_of(item)
    with unset_fake_temporarily():
        listed = None if value is None else value.tolist()
    return Shape(tuple(item.shape), item.stride(), item.dtype, item.device.type == "cpu", listed)
