"""Finds a model's repeated blocks, which are the units of checkpointing and of FSDP's gathers."""

import collections
import functools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from photofinish.errors import Unavailable
from photofinish.loading.libraries import imported_class


def repeated_blocks(module: nn.Module) -> dict[str, nn.Module]:
    """Return the repeated blocks by name.

    These are the layers that Transformers marks for checkpointing, or else the innermost composite
    layers that a `Sequential` or `ModuleList` repeats.
    """
    parts = dict(module.named_modules())
    marked = imported_class("transformers.modeling_layers", "GradientCheckpointingLayer")
    found = {k: each for k, each in parts.items() if isinstance(each, marked)}
    if not found:
        lists = (each for each in parts.values() if isinstance(each, nn.Sequential | nn.ModuleList))
        members = [[child for child in each if _is_composite(child)] for each in lists]
        counts = (collections.Counter(map(type, each)) for each in members)
        kinds = {kind for count in counts for kind in count if count[kind] > 1}
        listed = {child for each in members for child in each if type(child) in kinds}
        found = {name: each for name, each in parts.items() if each in listed}
    inner = set(found.values())
    return {k: each for k, each in found.items() if len(inner.intersection(each.modules())) == 1}


def checkpoint_blocks(module: nn.Module) -> int:
    """Make each block keep only its inputs and rerun in the backward pass, and return the count."""
    if not (blocks := repeated_blocks(module)):
        raise Unavailable(
            "the model has no repeated blocks in a Sequential or ModuleList to checkpoint"
        )
    for block in blocks.values():
        vars(block)["forward"] = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return len(blocks)


def _is_composite(module: nn.Module) -> bool:
    has_parts = next(module.children(), None) is not None and not isinstance(module, nn.ModuleList)
    scripted = isinstance(module, torch.jit.ScriptModule)
    return has_parts and not scripted and next(module.parameters(), None) is not None
