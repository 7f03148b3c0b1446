"""Keeps Transformers' attention on its fused kernel, in every process that runs a module."""

from typing import Any

import torch
from transformers import AttentionMaskInterface
from transformers.masking_utils import sdpa_mask


def mask_only_if_given(**arguments: Any) -> torch.Tensor | None:
    """Return no attention mask if none was given, and otherwise Transformers' own.

    While it is traced or captured, Transformers can turn a missing mask into an all-true one. That
    mask takes attention off its fused kernel, which makes the model three times slower.
    """
    unmasked = arguments.get("attention_mask") is None and arguments.get("local_size") is None
    if unmasked and arguments.get("allow_is_bidirectional_skip"):
        return None
    return sdpa_mask(**arguments)


AttentionMaskInterface.register("sdpa", mask_only_if_given)
