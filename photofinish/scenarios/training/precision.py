"""Applies a recipe's types and layout. A preflight needs this without the rest of a step."""

import torch
from torch import Tensor

from photofinish.loading.modules import DTYPES
from photofinish.scenarios.training.recipes import Recipe


def placed(tensor: Tensor, recipe: Recipe) -> Tensor:
    """Converts a weight, buffer or input to the recipe's type and layout."""
    if not tensor.is_floating_point():
        return tensor
    tensor = tensor.to(DTYPES[recipe.weights])
    images = recipe.channels_last and tensor.dim() == 4
    return tensor.to(memory_format=torch.channels_last) if images else tensor


def autocast(recipe: Recipe, device: torch.device) -> torch.autocast:
    dtype_name = recipe.autocast
    return torch.autocast(device.type, DTYPES[dtype_name or "bf16"], enabled=bool(dtype_name))
