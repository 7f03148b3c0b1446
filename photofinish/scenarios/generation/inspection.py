"""Finds a model's linear layers, and the work that a token takes, from a short trial run."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from photofinish.loading.language_config import windows_of
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.generation.loops import GenerateLoop, cached_tensors

NEW_TOKENS = 6


@dataclass(frozen=True)
class Attention:
    """One attention layer: the width of all its heads, a token's cached bytes, and its window."""

    width: int
    token_bytes: float
    window: float


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """What the trial run showed. Layers are identified by name.

    The layers in each of the `groups` read the same input. `input_sizes` has the mean magnitude of
    each layer's input channels.

    `prompt` and `step` count the weights that multiply each prompt token and each new token, and
    `first` counts those that prefill uses only once. `counted` is false if some weights are in
    layers that not every token passes, as in a mixture of experts. `cross_cache_bytes` is for one
    token.
    """

    groups: list[list[str]]
    input_sizes: dict[str, Tensor]
    prompt: int
    first: int
    step: dict[str, int]
    counted: bool
    attention: list[Attention]
    encoder_decoder: bool
    cross_cache_bytes: float

    def prefill_flops(self, batch_size: int, lengths: Lengths) -> int | None:
        """Counts the FLOPs of the linear layers and of attention, which is halved if causal."""
        tokens = lengths.prompt_tokens
        attention = (2 if self.encoder_decoder else 1) * sum(
            (tokens**2 - round(max(tokens - each.window, 0)) ** 2) * each.width
            for each in self.attention
        )
        products = tokens * self.prompt + self.first + attention
        return 2 * batch_size * products if self.counted else None

    def bytes_per_step(
        self, batch_size: int, lengths: Lengths, sizes: Mapping[str, float], kv_bytes: int
    ) -> int | None:
        """Counts the bytes that a decode step reads.

        It reads each weight once, at `sizes` bytes, and the cache at its size halfway through.
        """
        cache = lengths.prompt_tokens * self.cross_cache_bytes
        for each in self.attention:
            made = min(lengths.new_tokens / 2, each.window)
            given = 0 if self.encoder_decoder else min(lengths.prompt_tokens, each.window - made)
            cache += (lengths.beams * made + given) * each.token_bytes
        weights = round(sum(count * sizes[name] for name, count in self.step.items()))
        return weights + min(round(batch_size * cache), kv_bytes) if self.counted else None


def inspect_model(model: Any, tokens: Sequence[int]) -> Inspection:
    """Generates a few tokens, and records which layers ran on which inputs."""
    layers = {m: name for name, m in model.named_modules() if _is_product(m)}
    # This list holds, for each new token, the layers that ran and their inputs.
    passes: list[list[tuple[Any, Tensor]]] = [[]]
    hooks = [
        layer.register_forward_pre_hook(lambda layer, args: passes[-1].append((layer, args[0])))
        for layer in layers
    ]
    ids = torch.tensor([tokens], device=model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    output = GenerateLoop(model).generate(inputs, NEW_TOKENS, lambda _: passes.append([]))
    for hook in hooks:
        hook.remove()

    seen = defaultdict(list)
    for layer, given in (call for calls in passes for call in calls):
        seen[layers[layer]].append(given.reshape(-1, given.shape[-1]).float().abs())
    step: Counter[str] = Counter()
    for layer, _ in passes[1]:
        step[layers[layer]] += layer.weight.numel()
    head, encodes = model.get_output_embeddings(), bool(model.config.is_encoder_decoder)
    on_prompt = [(m is not head and x.numel() > x.shape[-1], m.weight) for m, x in passes[0]]
    cache = getattr(output, "past_key_values", None)
    cross = getattr(cache, "cross_attention_cache", None)
    cross_bytes = sum(each.nbytes for each in cached_tensors(cross))
    own = list(cached_tensors(getattr(cache, "self_attention_cache", cache)))
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 0)
    windows = windows_of(config)
    windows = windows if 2 * len(windows) == len(own) else [None] * (len(own) // 2)
    return Inspection(
        groups=_groups(passes[0], layers),
        input_sizes={name: torch.cat(rows).mean(0) for name, rows in seen.items()},
        prompt=sum(weight.numel() for each_token, weight in on_prompt if each_token),
        first=sum(weight.numel() for each_token, weight in on_prompt if not each_token),
        step=dict(step),
        counted=bool(own) and not any("expert" in name for name, _ in model.named_parameters()),
        attention=[
            Attention(heads * k.shape[-1], (k.nbytes + v.nbytes) / k.shape[-2], window or math.inf)
            for k, v, window in zip(own[::2], own[1::2], windows, strict=True)
        ],
        encoder_decoder=encodes,
        cross_cache_bytes=cross_bytes / len(tokens),
    )


def _is_product(layer: nn.Module) -> bool:
    """Tells whether a layer is a plain matrix product.

    A subclass with its own `forward` may do more, as a router of experts does.
    """
    plain = type(layer).forward in (nn.Linear.forward, Conv1D.forward)
    return plain or type(layer).__name__ == "FalconLinear"


def _groups(calls: Sequence[tuple[Any, Tensor]], names: Mapping[Any, str]) -> list[list[str]]:
    """Groups the layers of one module that run once each, in a row, on the very same tensor."""
    counts = Counter(layer for layer, _ in calls)
    groups: list[list[str]] = []
    last = None
    for layer, given in calls:
        key = (names[layer].rpartition(".")[0], id(given)) if counts[layer] == 1 else None
        if key and key == last:
            groups[-1].append(names[layer])
        elif [names[layer]] not in groups:
            groups.append([names[layer]])
        last = key
    return groups
