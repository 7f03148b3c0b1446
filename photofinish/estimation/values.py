"""Real values for the small tensors that a model branches on, such as masks and positions.

Without them Transformers cannot see that a mask hides nothing. It would build one in full, and
attention would take another kernel and more memory than it really does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves, tree_map

MAX_INTEGERS, MAX_FLOATS = 2**22, 2**16
CPU = torch.device("cpu")


def tensors_of(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (MAX_FLOATS if tensor.is_floating_point() else MAX_INTEGERS)


def remember(fake: Tensor, value: Tensor | None) -> None:
    vars(fake)["_value"] = value


def value_of(tensor: Tensor) -> Tensor | None:
    if not isinstance(tensor, FakeTensor):
        return tensor
    return vars(tensor).get("_value", tensor.constant)


def follow(func: Any, arguments: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Computes the values of an operator's small outputs, if all its inputs have known values."""
    known = all(value_of(each) is not None for each in inputs) and "empty" not in func.__name__
    if outputs and known and all(map(is_small, outputs)):
        for fake, value in zip(outputs, tensors_of(_run(func, arguments)), strict=True):
            remember(fake, value)
    else:
        for fake in outputs:
            remember(fake, None)


def answer(func: Any, arguments: Any, faked: Callable[[Tensor], Tensor]) -> Any:
    """Runs an operator whose result or shape depends on values. Unknown values count as zeros."""
    return tree_map(lambda e: faked(e) if isinstance(e, Tensor) else e, _run(func, arguments))


def _run(func: Any, arguments: Any) -> Any:
    def real(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return CPU if isinstance(item, torch.device) else item
        value = value_of(item)
        return torch.zeros((), dtype=item.dtype).expand(item.shape) if value is None else value

    with unset_fake_temporarily():
        args, kwargs = tree_map(real, arguments)
        return func(*args, **kwargs)
