"""Runs a causal model of Transformers on the static cache, through its attention hook."""

import inspect
import itertools
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoSelfAttention

from photofinish.errors import Unavailable
from photofinish.loading.language_config import windows_of
from photofinish.scenarios.generation.attention import NO_WINDOW, CacheIndex, LayerCache

PLAIN_LAYERS = {"full_attention", "sliding_attention"}
# These rotary embeddings depend on the text's length, which the host would have to wait for.
BY_LENGTH = "longrope|dynamic"
# `_attend` applies the first set of arguments. The second set does not change its result.
APPLIED_TERMS = {"scaling", "sliding_window"}
IDLE_TERMS = {
    *("position_ids", "cache_position", "use_cache", "logits_to_keep", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}
# `_attend` is right only if these arguments have these values.
FIXED_TERMS = {"dropout": 0, "is_causal": True}


class Causal:
    """Takes over the model's attention, so that the model itself needs no cache and no mask."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        neo = [each for each in model.modules() if type(each) is GPTNeoSelfAttention]
        hooked = neo or model._supports_attention_backend or model._can_set_attn_implementation()
        kinds = set(getattr(config, "layer_types", None) or ())
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        rotation = str(getattr(config, "rope_parameters", None))
        varies = getattr(model, "_is_stateful", False) or re.search(BY_LENGTH, rotation)
        if not (hooked and takes_positions) or varies or kinds - PLAIN_LAYERS:
            raise _no_cache_for(model)
        self._model = model
        self._shapes: dict[nn.Module, tuple[int, int, torch.dtype]] = {}
        self._find_attention(neo)
        # Some models put their window only into the mask, which the hook does not use.
        for layer, window in itertools.zip_longest(self._shapes, windows_of(config)):
            if layer is not None:
                layer.__dict__["cache_window"] = window or NO_WINDOW
        holds = set(self._shapes).intersection
        stacks = (each for each in model.modules() if isinstance(each, nn.ModuleList))
        self.blocks = [block for stack in stacks for block in stack if holds(block.modules())]
        self.caches: list[LayerCache] = []

    def allocate(
        self, batch_size: int, beams: int, prompt_tokens: int, new_tokens: int
    ) -> CacheIndex:
        for layer in self._shapes:
            layer.__dict__.pop("layer_cache", None)
        self.caches.clear()
        self._index = CacheIndex(batch_size, beams, prompt_tokens + new_tokens, self._model.device)
        for layer, shape in self._shapes.items():
            self.caches.append(layer_cache := LayerCache.empty(self._index, *shape))
            layer.__dict__["layer_cache"] = layer_cache
        return self._index

    def prefill(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """Reads the prompts and returns the logits. Only last tokens reach the output layer."""
        last = torch.arange(len(ids), device=ids.device), lengths - 1
        head, index = self._model.get_output_embeddings(), self._index
        index.prefilling = True
        with head.register_forward_pre_hook(lambda _, args: args[0][last][:, None]):
            logits = self._forward(ids, torch.arange(ids.shape[1], device=ids.device)[None])
        index.prefilling = False
        index.begin(lengths)
        return logits.repeat_interleave(index.beams, 0) if index.beams > 1 else logits

    def rewind(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """Steps back to just before each prompt's last token, and returns that token."""
        self._index.begin(lengths - 1)
        return ids.gather(1, lengths[:, None] - 1)

    def decode(self, tokens: Tensor) -> Tensor:
        self._index.claim()
        logits = self._forward(tokens[:, None], self._index.positions[:, None])
        self._index.positions += 1
        return logits

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self._model(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 0]

    def _find_attention(self, neo: list[Any]) -> None:
        """Finds the attention layers with a trial call, and installs the hook on them."""
        calls = []
        unknown: set[str] = set()

        def record(
            layer: Any, query: Tensor, key: Tensor, value: Tensor, *masks: Any, **terms: Any
        ) -> Any:
            calls.append(key.shape == value.shape)
            unknown.update(name for name, term in terms.items() if not _is_known(name, term))
            if any(mask is not None for mask in masks):
                unknown.add("attention_mask")
            self._shapes[layer] = key.shape[1], key.shape[3], value.dtype
            return query.new_zeros(1, 1, query.shape[1], value.shape[3]), None

        config, before = self._model.config, self._model.config._attn_implementation
        AttentionInterface.register("photofinish", record)
        config._attn_implementation = "photofinish"
        for layer in neo:
            layer.__class__ = _HookedNeo
        zero = torch.zeros(1, 1, dtype=torch.int64, device=self._model.device)
        self._forward(zero, zero)
        AttentionInterface.register("photofinish", _attend)
        if unknown or not calls or not all(calls) or len(calls) != len(self._shapes):
            config._attn_implementation = before
            raise _no_cache_for(self._model, unknown)


def _is_known(name: str, term: Any) -> bool:
    """Tells whether the static cache gives the model's own result for this attention argument."""
    if term is None or name in APPLIED_TERMS or name in IDLE_TERMS:
        return True
    return name in FIXED_TERMS and term == FIXED_TERMS[name]


def _attend(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = sliding_window or layer.cache_window
    return layer.layer_cache.attend(query, key, value, scale, window).transpose(
        1, 2
    ).contiguous(), None


# A model that an export loads needs the hook too.
AttentionInterface.register("photofinish", _attend)
HOOKS = AttentionInterface()


class _HookedNeo(GPTNeoSelfAttention):
    """Adds the hook to GPT-Neo, which predates it and does not scale its scores."""

    def _attn(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None) -> Any:
        attended, _ = HOOKS["photofinish"](self, query, key, value, None, scaling=1.0)
        return attended.transpose(1, 2), None


def _no_cache_for(model: Any, terms: Collection[str] = ()) -> Unavailable:
    detail = f", which takes {' and '.join(sorted(terms))}" if terms else ""
    return Unavailable(
        f"the static cache does not know this {model.config.model_type} model's attention{detail}; "
        "the eager variants and dynamic-int8 run it through generate"
    )
