"""A causal model of Transformers on the static cache, through its hook for attention."""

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
from photofinish.loading.language_models import windows_of
from photofinish.scenarios.generation.attention import NO_WINDOW, Places, Slot

PLAIN_LAYERS = {"full_attention", "sliding_attention"}
# Rotations that depend on the text's length, for which the host must ask the device.
BY_LENGTH = "longrope|dynamic"
# The arguments of attention that `_attend` applies, and those that do not change its result.
APPLIED_TERMS = {"scaling", "sliding_window"}
IDLE_TERMS = {
    *("position_ids", "cache_position", "use_cache", "logits_to_keep", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}
# The arguments that `_attend` is right for at one value only.
FIXED_TERMS = {"dropout": 0, "is_causal": True}


class Causal:
    """Takes over the model's attention, so that the model itself needs no cache and no mask."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        neo = [each for each in model.modules() if type(each) is GPTNeoSelfAttention]
        hooked = neo or model._supports_attention_backend or model._can_set_attn_implementation()
        kinds = set(getattr(config, "layer_types", None) or ())
        placed = "position_ids" in inspect.signature(model.forward).parameters
        rotation = str(getattr(config, "rope_parameters", None))
        varies = getattr(model, "_is_stateful", False) or re.search(BY_LENGTH, rotation)
        if not (hooked and placed) or varies or kinds - PLAIN_LAYERS:
            raise _no_cache_for(model)
        self._model = model
        self._shapes: dict[nn.Module, tuple[int, int, torch.dtype]] = {}
        self._find_attention(neo)
        # Some models put their window only into the mask, which the hook does without.
        for layer, window in itertools.zip_longest(self._shapes, windows_of(config)):
            if layer is not None:
                layer.__dict__["reach"] = window or NO_WINDOW
        holds = set(self._shapes).intersection
        stacks = (each for each in model.modules() if isinstance(each, nn.ModuleList))
        self.blocks = [block for stack in stacks for block in stack if holds(block.modules())]
        self.slots: list[Slot] = []

    def allocate(self, batch_size: int, beams: int, prompt_tokens: int, new_tokens: int) -> Places:
        for layer in self._shapes:
            layer.__dict__.pop("slot", None)
        self.slots.clear()
        self._places = Places(batch_size, beams, prompt_tokens + new_tokens, self._model.device)
        for layer, shape in self._shapes.items():
            self.slots.append(slot := Slot.empty(self._places, *shape))
            layer.__dict__["slot"] = slot
        return self._places

    def prefill(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """Only each prompt's last token reaches the output layer."""
        last = torch.arange(len(ids), device=ids.device), lengths - 1
        head, places = self._model.get_output_embeddings(), self._places
        places.prefilling = True
        with head.register_forward_pre_hook(lambda _, args: args[0][last][:, None]):
            logits = self._forward(ids, torch.arange(ids.shape[1], device=ids.device)[None])
        places.prefilling = False
        places.begin(lengths)
        return logits.repeat_interleave(places.beams, 0) if places.beams > 1 else logits

    def rewind(self, ids: Tensor, lengths: Tensor) -> Tensor:
        self._places.begin(lengths - 1)
        return ids.gather(1, lengths[:, None] - 1)

    def decode(self, tokens: Tensor) -> Tensor:
        self._places.claim()
        logits = self._forward(tokens[:, None], self._places.positions[:, None])
        self._places.positions += 1
        return logits

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self._model(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 0]

    def _find_attention(self, neo: list[Any]) -> None:
        calls = []
        unknown: set[str] = set()

        def note(
            layer: Any, query: Tensor, key: Tensor, value: Tensor, *masks: Any, **terms: Any
        ) -> Any:
            calls.append(key.shape == value.shape)
            unknown.update(name for name, term in terms.items() if not _is_known(name, term))
            if any(mask is not None for mask in masks):
                unknown.add("attention_mask")
            self._shapes[layer] = key.shape[1], key.shape[3], value.dtype
            return query.new_zeros(1, 1, query.shape[1], value.shape[3]), None

        config, before = self._model.config, self._model.config._attn_implementation
        AttentionInterface.register("photofinish", note)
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
    """Whether the static cache gives the model's own result for this argument of its attention."""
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
    window = sliding_window or layer.reach
    return layer.slot.attend(query, key, value, scale, window).transpose(1, 2).contiguous(), None


HOOKS = AttentionInterface()


class _HookedNeo(GPTNeoSelfAttention):
    """GPT-Neo is older than the hook, and does not scale its scores."""

    def _attn(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None) -> Any:
        attended, _ = HOOKS["photofinish"](self, query, key, value, None, scaling=1.0)
        return attended.transpose(1, 2), None


def _no_cache_for(model: Any, terms: Collection[str] = ()) -> Unavailable:
    detail = f", which takes {' and '.join(sorted(terms))}" if terms else ""
    return Unavailable(
        f"the static cache does not know this {model.config.model_type} model's attention{detail}; "
        "the eager variants and dynamic-int8 run it through generate"
    )
