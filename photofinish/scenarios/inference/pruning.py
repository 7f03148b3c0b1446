"""Magnitude pruning, as a step before any backend. Nothing is trained again afterwards."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from photofinish.errors import InputError
from photofinish.interfaces import Inputs
from photofinish.loading.modules import replace_conv1d

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
# Kernels work in blocks of channels, and an odd width would be slower than the whole layer.
BLOCK = 16
MAX_CHANNELS_PERCENT = 90

# A layer that writes channels, any that keep each to itself, and the one layer that reads them.
Chain = list[str]


@torch.no_grad()
def prune(module: nn.Module, example: Inputs, amount: float, structured: bool) -> dict[str, Any]:
    """Takes about `amount` of the multiplied weights out of `module`, and says what came of it."""
    before = sum(weight.numel() for weight in _weights(module))
    if not before:
        raise InputError("this model multiplies by no weights, so leave out --prune")
    if structured:
        _remove_channels(module, example, amount * before)
    else:
        for weight in _weights(module):
            smallest = weight.abs().flatten().topk(round(amount * weight.numel()), largest=False)
            weight[torch.unravel_index(smallest.indices, weight.shape)] = 0
    weights = _weights(module)
    return {
        "sparsity": round(1 - sum(int(each.count_nonzero()) for each in weights) / before, 4),
        "removed_share": round(1 - sum(each.numel() for each in weights) / before, 4),
    }


def _weights(module: nn.Module) -> list[torch.Tensor]:
    """Lists the weights to prune.

    Embedding tables are only looked up, and stay whole even where a layer shares one.
    """
    tables = {each.weight for each in module.modules() if isinstance(each, nn.Embedding)}
    return [
        weight
        for name, weight in module.named_parameters()
        if weight.dim() > 1 and "weight" in name.rpartition(".")[2] and weight not in tables
    ]


def _remove_channels(module: nn.Module, example: Inputs, wanted: float) -> None:
    """Removes the same share of each chain's channels, weakest first, so that layers shrink."""
    replace_conv1d(module)
    chains = _chains(module, example)
    layers: dict[str, Any] = dict(module.named_modules())

    def widths(percent: int) -> list[int]:
        return [_narrowed(len(layers[chain[0]].weight), percent) for chain in chains]

    def removed(percent: int) -> float:
        kept = {name: 1.0 for chain in chains for name in chain if not _is_norm(layers[name])}
        for chain, width in zip(chains, widths(percent), strict=True):
            for name in kept.keys() & chain:
                kept[name] *= width / len(layers[chain[0]].weight)
        return sum(layers[name].weight.numel() * (1 - share) for name, share in kept.items())

    possible = [percent for percent in range(MAX_CHANNELS_PERCENT + 1) if removed(percent)]
    if not possible:
        raise InputError(
            "no channel of this model passes from one convolution or linear layer to just one "
            "other, so none can be removed; use --prune-method unstructured"
        )
    percent = min(possible, key=lambda percent: abs(removed(percent) - wanted))
    for chain, width in zip(chains, widths(percent), strict=True):
        strongest = _strength([layers[name] for name in chain]).topk(width).indices
        _keep([layers[name] for name in chain], strongest.sort().values)


def _narrowed(width: int, percent: int) -> int:
    block = BLOCK if width >= 4 * BLOCK else 1
    return width - min(round(width * percent / 100 / block) * block, width - block)


def _chains(module: nn.Module, example: Inputs) -> list[Chain]:
    """Layers that run one after another are a chain if the model runs with one channel less.

    A residual sum, a second reader or a split into heads makes that trial fail on a shape.
    """
    names = {layer: name for name, layer in module.named_modules()}
    called: list[Any] = []
    with nn.modules.module.register_module_forward_pre_hook(lambda layer, _: called.append(layer)):
        shapes = [each.shape for each in module(*example.values())]
    called = [each for each in called if isinstance(each, (nn.Linear, *CONVOLUTIONS, *NORMS))]
    mixing = [place for place, layer in enumerate(called) if not _keeps_channels_apart(layer)]
    # A copy that shares every tensor costs nothing, and `_keep` changes none of them.
    tensors = {id(each): each for each in (*module.parameters(), *module.buffers())}
    chains = []
    for first, last in itertools.pairwise(mixing):
        layers = called[first : last + 1]
        width = len(layers[0].weight)
        once = all(called.count(layer) == 1 for layer in layers)
        if once and 1 < width == layers[-1].weight.shape[1]:
            chain, trial = [names[layer] for layer in layers], copy.deepcopy(module, dict(tensors))
            try:
                _keep([trial.get_submodule(name) for name in chain], torch.arange(width - 1))
                if [each.shape for each in trial(*example.values())] == shapes:
                    chains.append(chain)
            except (RuntimeError, IndexError, ValueError, AssertionError):
                continue
    return chains


def _is_norm(layer: nn.Module) -> bool:
    return isinstance(layer, NORMS)


def _keeps_channels_apart(layer: Any) -> bool:
    return _is_norm(layer) or 1 < getattr(layer, "groups", 1) == len(layer.weight)


def _strength(layers: Sequence[Any]) -> torch.Tensor:
    """Rates each channel by its scale as written, times the weights that read it."""
    writer, *between, reader = layers
    scales = [each.weight.abs() for each in between if _is_norm(each) and each.affine]
    written = math.prod(scales) if scales else writer.weight.flatten(1).norm(dim=1)
    return written * reader.weight.transpose(0, 1).flatten(1).norm(dim=1)


def _keep(layers: Sequence[Any], channels: torch.Tensor) -> None:
    *writers, reader = layers
    sizes = {reader: ["in_features", "in_channels"]}
    for layer in writers:
        depthwise = ["in_channels", "groups"] if _keeps_channels_apart(layer) else []
        sizes[layer] = ["out_features", "out_channels", "num_features", *depthwise]
        for name in ("weight", "bias", "running_mean", "running_var"):
            if (tensor := getattr(layer, name, None)) is not None:
                learned = isinstance(tensor, nn.Parameter)
                kept = tensor[channels]
                setattr(layer, name, nn.Parameter(kept, False) if learned else kept)
    reader.weight = nn.Parameter(reader.weight[:, channels].contiguous(), False)
    for layer, names in sizes.items():
        vars(layer).update(dict.fromkeys(vars(layer).keys() & names, len(channels)))
