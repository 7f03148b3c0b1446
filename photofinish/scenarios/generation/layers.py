"""Rewrites a language model's linear layers: those that read one input become one product."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from photofinish.interfaces import Layer
from photofinish.scenarios.generation.inspection import Inspection

Convert = Callable[[Layer], nn.Module | None]


def rewrite(model: Any, found: Inspection, convert: Convert | None, merge: bool) -> set[str]:
    """Gives the names of the layers that `convert` has replaced."""
    head = model.get_output_embeddings()
    converted: set[str] = set()
    for names in found.groups if merge else [[name] for name in found.input_sizes]:
        members = [model.get_submodule(name) for name in names]
        linear, sizes = _joined(members), found.input_sizes[names[0]]
        layer = Layer(linear=linear, input_sizes=sizes, is_output=members[0] is head)
        product = convert(layer) if convert else None
        converted |= set() if product is None else set(names)
        widths = [len(_weight(each)) for each in members]
        shared = Shared(linear if product is None else product)
        for index, name in enumerate(names):
            start = sum(widths[:index])
            bounds = start, start + widths[index], sum(widths)
            model.set_submodule(name, Part(shared, *bounds, linear.weight.new_empty(0)))
        del members, linear, layer
        if model.device.type == "cuda":
            # Or the next product would be carved out of this one's originals, and keep them held.
            torch.cuda.empty_cache()
    return converted


class Shared(nn.Module):
    def __init__(self, product: nn.Module) -> None:
        super().__init__()
        self.product = product
        self.output: Any = None


class Part(nn.Module):
    """A layer's columns of a product, which the first part computes and the last lets go."""

    def __init__(self, shared: Shared, start: int, stop: int, width: int, like: Tensor) -> None:
        super().__init__()
        self.shared = shared
        self.start, self.stop, self.last = start, stop, stop == width
        # Some models ask a layer's weight which type their activations should have.
        self.weight = like

    def forward(self, input: Tensor) -> Tensor:
        if self.start == 0 and self.last:
            return self.shared.product(input)
        whole = self.shared.output if self.start else self.shared.product(input)
        self.shared.output = None if self.last else whole
        return whole[..., self.start : self.stop]


def _joined(layers: Sequence[Any]) -> nn.Linear:
    if len(layers) == 1 and isinstance(layers[0], nn.Linear):
        return layers[0]
    weights = [_weight(each) for each in layers]
    linear = nn.Linear(weights[0].shape[1], sum(map(len, weights)), bias=False, device="meta")
    linear.weight = nn.Parameter(torch.cat(weights).contiguous(), requires_grad=False)
    if any(each.bias is not None for each in layers):
        biases = [_weight(e)[:, 0] * 0 if e.bias is None else e.bias for e in layers]
        linear.bias = nn.Parameter(torch.cat(biases), requires_grad=False)
    return linear


def _weight(layer: Any) -> Tensor:
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight
