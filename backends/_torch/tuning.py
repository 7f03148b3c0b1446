"""Rewrites that make a module with convolutions faster, and leave its outputs as they are."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from photofinish.interfaces import Inputs

from .._common.artifacts import call_on_copy, outputs_match


class Tuned(nn.Module):
    """A module together with the cast and layout change that its FP32 inputs need."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.dtype = torch.float32
        self.channels_last = False

    def convert(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        if self.channels_last and tensor.dim() == 4:
            return tensor.to(self.dtype, memory_format=torch.channels_last)
        return tensor.to(self.dtype)

    def buffers_for(self, example: Inputs) -> Inputs:
        return {name: self.convert(tensor).clone() for name, tensor in example.items()}

    def forward(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.module(*[self.convert(tensor) for tensor in tensors])


def tune(tuned: Tuned, example: Inputs) -> tuple[Tuned, dict[str, Any]]:
    """Try each rewrite, and return the tuned module with facts about those that were kept.

    A rewrite is kept only if the outputs stay the same, since a model may `view` a tensor or reuse
    a convolution.
    """
    facts: dict[str, Any] = {"folded_batch_norms": 0, "patch_products": 0, "channels_last": False}
    original = functools.cache(functools.partial(call_on_copy, tuned, example))
    for fact, rewrite in zip(facts, (_fold_norms, _patch_products, _channels_last), strict=True):
        if not any(isinstance(each, nn.Conv2d) for each in tuned.modules()):
            break
        candidate = copy.deepcopy(tuned)
        outcome = rewrite(candidate, example)
        if outcome and outputs_match(functools.partial(call_on_copy, candidate, example), original):
            tuned, facts[fact] = candidate, outcome
    return tuned, facts


class Patches(nn.Module):
    """A convolution whose windows tile the image, computed as one matrix product.

    With three input channels, cuDNN takes ten times as long over a vision transformer's patches.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        height, width = self.weight.shape[2:]
        tiles = input.unflatten(3, (-1, width)).unflatten(2, (-1, height))
        rows = tiles.permute(0, 2, 4, 1, 3, 5).flatten(3)
        return nn.functional.linear(rows, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


def _patch_products(tuned: Tuned, example: Inputs) -> int:
    found = {
        name: conv
        for name, conv in tuned.named_modules()
        if type(conv) is nn.Conv2d
        and conv.kernel_size == conv.stride
        and min(conv.stride) > 2
        and (conv.padding, conv.groups) == ((0, 0), 1)
    }
    for name, conv in found.items():
        tuned.set_submodule(name, Patches(conv))
    return len(found)


def _channels_last(tuned: Tuned, example: Inputs) -> bool:
    tuned.channels_last = True
    for conv in (each for each in tuned.modules() if isinstance(each, nn.Conv2d)):
        conv.weight.data = conv.weight.data.to(memory_format=torch.channels_last)
    return True


def _fold_norms(tuned: Tuned, example: Inputs) -> int:
    """Fold each batch norm into the convolution before it, and return how many were folded.

    Hooks on a forward pass find the pairs, which works where symbolic tracing does not.
    """
    outputs: list[tuple[torch.Tensor, nn.Conv2d]] = []
    pairs: dict[str, tuple[nn.Conv2d, nn.BatchNorm2d]] = {}
    names = {module: name for name, module in tuned.named_modules()}

    def watch(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(module, nn.Conv2d):
            outputs.append((output, module))
        elif isinstance(module, nn.BatchNorm2d) and module.track_running_stats:
            for conv in (conv for tensor, conv in outputs if inputs and tensor is inputs[0]):
                pairs[names[module]] = conv, module

    with nn.modules.module.register_module_forward_hook(watch):
        call_on_copy(tuned, example)
    for name, (conv, norm) in pairs.items():
        fused = fuse_conv_bn_eval(conv, norm)
        conv.weight, conv.bias = fused.weight, fused.bias
        # timm keeps the activation inside the norm layer.
        rest = [child for child in norm.children() if not isinstance(child, nn.Identity)]
        tuned.set_submodule(name, rest[0] if len(rest) == 1 else nn.Sequential(*rest).eval())
    return len(pairs)
