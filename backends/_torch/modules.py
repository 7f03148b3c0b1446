"""Builds, stores and loads the tuned module that the PyTorch backends share."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from photofinish import Build, Target
from photofinish.interfaces import Function
from photofinish.loading import pickling
from photofinish.loading.graph_models import graph_operators, holds_torchscript
from photofinish.loading.modules import DTYPES
from photofinish.processes.heap import forget_host_peak

from .._common.artifacts import read_facts, write_facts
from .._common.cuda import has_tf32
from .packing import can_be_packed, is_worth_packing
from .tuning import Tuned, tune

MODULE_FILE = "module.pt"
CONVOLUTION = re.compile(r"_?conv(?!ert)")
OTHER_PRODUCT = re.compile("linear|addmm|gemm|matmul|lstm|gru|rnn")


def build_tuned(build: Build, target: Target, dtype: torch.dtype | None = None) -> Path:
    """Rewrite the module in FP32, then cast and store it, so that no row loads an FP32 copy."""
    dtype, packs = dtype or DTYPES[target.variant.precision], is_worth_packing(target)

    def make(folder: Path) -> None:
        tuned, facts = tune(Tuned(build.module()).eval(), build.batch(min(2, target.batch_size)))
        if packs:
            facts["packed"] = can_be_packed(tuned.module, build.batch(3))
        tuned.dtype = dtype
        save_module(folder, tuned.to(dtype), facts)

    return build.cached("tuned", make, dtype=dtype, packs=packs)


def is_convolutional(module: nn.Module) -> bool:
    """Return whether convolutions are at least half of the layers that multiply by weights."""
    convolutions = sum(isinstance(each, nn.modules.conv._ConvNd) for each in module.modules())
    others = sum(isinstance(each, nn.Linear | nn.RNNBase) for each in module.modules())
    operators = graph_operators(module)
    convolutions += sum(bool(CONVOLUTION.match(name)) for name in operators)
    others += sum(bool(OTHER_PRODUCT.match(name)) for name in operators)
    return convolutions >= max(others, 1)


def is_mostly(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    """Return whether such layers hold most weights, and the model is not convolutional."""
    holds_most = 2 * multiplied_weights(module, kinds) > multiplied_weights(module)
    return holds_most and not is_convolutional(module)


def multiplied_weights(module: nn.Module, kinds: tuple[type, ...] = (nn.Module,)) -> int:
    """Count the floating-point weights that are multiplied. Embedding tables are only looked up."""
    return sum(
        weight.numel()
        for layer in module.modules()
        if isinstance(layer, kinds) and not isinstance(layer, nn.Embedding)
        for weight in layer.parameters(recurse=False)
        if weight.dim() > 1
    )


def save_module(folder: Path, module: nn.Module, facts: dict[str, Any]) -> None:
    pickling.save(module, folder / MODULE_FILE)
    write_facts(folder, facts)


def load_module(folder: Path, target: Target) -> tuple[Any, dict[str, Any]]:
    module = torch.load(folder / MODULE_FILE, map_location=target.device, weights_only=False)
    if holds_torchscript(module):
        # TorchScript is loaded from a serialized copy, which must not count as the model's memory.
        forget_host_peak()
        if target.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    # Recurrent layers gather their weights for cuDNN only in `to`.
    return module.to(target.device), read_facts(folder) | tf32_facts(target)


def by_name(forward: Callable[..., Sequence[torch.Tensor]], target: Target) -> Function:
    names = list(target.example)
    return lambda inputs: forward(*[inputs[name] for name in names])


def tf32_facts(target: Target) -> dict[str, Any]:
    if target.device.type != "cuda" or target.variant.precision != "fp32":
        return {"tf32": False} if target.variant.precision == "fp32" else {}
    able = has_tf32(target.device)
    allowed = {
        "tf32_convolutions": able and bool(torch.backends.cudnn.allow_tf32),
        "tf32_matmuls": able and bool(torch.backends.cuda.matmul.allow_tf32),
    }
    return {"tf32": any(allowed.values()), **allowed}
