"""Lets photofinish run a model without leaving a change in it or in the random generators."""

import contextlib
import operator
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn


@contextlib.contextmanager
def kept_state(module: nn.Module) -> Iterator[None]:
    """Restore the module's attributes and buffers afterwards, unless a call has added weights."""
    layers = [each for each in module.modules() if not isinstance(each, torch.jit.ScriptModule)]
    attributes = [vars(each) for each in layers]
    values = [value for each in attributes for value in each.values()]
    containers = [each for each in values if isinstance(each, dict | list | set | deque)]
    copies = [(each, _contents(each)) for each in (*attributes, *containers)]
    tensors = [(each, each.clone()) for each in state_tensors(module)]
    weights = _weight_count(module)
    try:
        yield
    finally:
        if _weight_count(module) == weights:
            for container, before in copies:
                _restore(container, before)
            with torch.inference_mode():
                for tensor, saved in tensors:
                    if not torch.equal(tensor, saved):
                        tensor.resize_as_(saved).copy_(saved)


def state_tensors(module: nn.Module) -> list[torch.Tensor]:
    """List the buffers, and the tensors that are plain attributes."""
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    return [
        each
        for each in (*module.buffers(), *attributes)
        if type(each) is torch.Tensor and each.layout == torch.strided and not each.is_meta
    ]


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the host's generators in Python, NumPy and PyTorch, and restore them afterwards."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def _contents(container: Any) -> list[Any]:
    """List a container's items, with each of a dictionary's keys followed by its value."""
    pairs = container.items() if isinstance(container, dict) else zip(container)
    return [each for pair in pairs for each in pair]


def _restore(container: Any, before: list[Any]) -> None:
    """Refill a container only if it has changed, since a frozen one refuses any write."""
    now = _contents(container)
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(before[::2], before[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)


def _weight_count(module: nn.Module) -> int:
    return sum(not nn.parameter.is_lazy(each) for each in module.parameters())
