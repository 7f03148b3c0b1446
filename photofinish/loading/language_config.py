"""Reads the limits of a language model from its settings."""

from typing import Any


def context_of(config: Any) -> int | None:
    text = config.get_text_config()
    names = ("max_position_embeddings", "n_positions", "max_seq_len")
    return next(filter(None, (getattr(text, name, None) for name in names)), None)


def windows_of(config: Any) -> list[int | None]:
    """Return how many tokens each layer's attention reaches back, or None where it sees all."""
    text = config.get_text_config()
    if kinds := getattr(text, "attention_layers", None):
        return [text.window_size if kind == "local" else None for kind in kinds]
    window = getattr(text, "sliding_window", None) or None
    count = getattr(text, "num_hidden_layers", 0)
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * count
    return [window if kind == "sliding_attention" else None for kind in kinds]
