"""Helpers for the tasks that tokenize texts themselves, because they need each token's offsets."""

from typing import Any

import numpy as np
from tokenizers import Tokenizer

from photofinish.datasets.free_shapes import Example, FreeShape
from photofinish.interfaces import Head

INPUT_NAMES = ("input_ids", "token_type_ids", "attention_mask")


def plain_tokenizer(head: Head, max_length: int, **truncation: Any) -> Tokenizer:
    """Copies the checkpoint's tokenizer in a form that needs no Transformers, and does not pad."""
    tokenizer = Tokenizer.from_str(head.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length, **truncation)
    return tokenizer


def input_names(head: Head) -> list[str]:
    return [name for name in INPUT_NAMES if name in head.tokenizer.model_input_names]


def token_shape(head: Head) -> FreeShape:
    return FreeShape(("tokens",), {"input_ids": head.tokenizer.pad_token_id})


def token_arrays(encoding: Any, names: list[str]) -> Example:
    fields = {
        "input_ids": encoding.ids,
        "token_type_ids": encoding.type_ids,
        "attention_mask": encoding.attention_mask,
    }
    return {name: np.array(fields[name], np.int64) for name in names}
