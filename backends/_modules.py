"""What the PyTorch backends share: a tuned module at a precision, stored and loaded."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from photofinish import Build, Target
from photofinish.interfaces import Function, Inputs

from ._artifacts import outputs_match, read_facts, write_facts

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MODULE_FILE = "module.pt"


class Tuned(nn.Module):
    """A module, with the conversion that its FP32 inputs need."""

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


def build_tuned(build: Build, target: Target) -> Path:
    """Batch norm folded in FP32, channels last, then cast, so that no FP32 copy is ever loaded."""
    dtype = DTYPES[target.variant.precision]

    def make(folder: Path) -> None:
        tuned, facts = _tune(Tuned(build.module()).eval(), build.batch(min(2, target.batch_size)))
        tuned.dtype = dtype
        save_module(folder, tuned.to(dtype), facts)

    return build.cached("tuned", make, dtype=dtype)


def is_convolutional(module: nn.Module) -> bool:
    """Whether convolutions are at least half of the layers that multiply by weights."""
    convolutions = sum(isinstance(each, nn.modules.conv._ConvNd) for each in module.modules())
    others = sum(isinstance(each, nn.Linear | nn.RNNBase) for each in module.modules())
    return convolutions >= max(others, 1)


def save_module(folder: Path, module: nn.Module, facts: dict[str, Any]) -> None:
    torch.save(module, folder / MODULE_FILE, pickle_module=cloudpickle)
    write_facts(folder, facts)


def load_module(folder: Path, target: Target) -> tuple[Any, dict[str, Any]]:
    module = torch.load(folder / MODULE_FILE, map_location=target.device, weights_only=False)
    # Recurrent layers gather their weights for cuDNN only in `to`.
    return module.to(target.device), read_facts(folder) | tf32_facts(target)


def by_name(forward: Callable[..., Sequence[torch.Tensor]], target: Target) -> Function:
    names = list(target.example)
    return lambda inputs: forward(*[inputs[name] for name in names])


def tf32_facts(target: Target) -> dict[str, Any]:
    if target.device.type != "cuda" or target.variant.precision != "fp32":
        return {"tf32": False} if target.variant.precision == "fp32" else {}
    allowed = {
        "tf32_convolutions": bool(torch.backends.cudnn.allow_tf32),
        "tf32_matmuls": bool(torch.backends.cuda.matmul.allow_tf32),
    }
    return {"tf32": any(allowed.values()), **allowed}


def _tune(tuned: Tuned, example: Inputs) -> tuple[Tuned, dict[str, Any]]:
    """Each rewrite is kept only if the outputs stay: a model may `view`, or reuse a convolution."""
    facts: dict[str, Any] = {"folded_batch_norms": 0, "channels_last": False}
    if not any(isinstance(each, nn.Conv2d) for each in tuned.modules()):
        return tuned, facts
    for fact, rewrite in (("folded_batch_norms", _fold_norms), ("channels_last", _channels_last)):
        candidate = copy.deepcopy(tuned)
        outcome = rewrite(candidate, example)
        if outputs_match(partial(candidate, *example.values()), partial(tuned, *example.values())):
            tuned, facts[fact] = candidate, outcome
    return tuned, facts


def _channels_last(tuned: Tuned, example: Inputs) -> bool:
    tuned.channels_last = True
    for conv in (each for each in tuned.modules() if isinstance(each, nn.Conv2d)):
        conv.weight.data = conv.weight.data.to(memory_format=torch.channels_last)
    return True


def _fold_norms(tuned: Tuned, example: Inputs) -> int:
    """Finds the pairs by watching a forward pass, which works where symbolic tracing does not."""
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
        tuned(*example.values())
    for name, (conv, norm) in pairs.items():
        fused = fuse_conv_bn_eval(conv, norm)
        conv.weight, conv.bias = fused.weight, fused.bias
        # timm keeps the activation inside the norm layer.
        rest = [child for child in norm.children() if not isinstance(child, nn.Identity)]
        tuned.set_submodule(name, rest[0] if len(rest) == 1 else nn.Sequential(*rest).eval())
    return len(pairs)
