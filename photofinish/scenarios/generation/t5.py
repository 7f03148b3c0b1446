"""Runs T5 and mT5 on the static cache, with the model's own layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from photofinish.scenarios.generation.attention import (
    NO_WINDOW,
    CacheIndex,
    LayerCache,
    attend_to_cache,
)
from photofinish.scenarios.generation.loops import start_token

MODEL_TYPES = ("t5", "mt5")


class T5:
    """Runs the prefill and decode steps of a T5 model.

    Prefill runs the encoder, stores each decoder layer's keys and values for its output, and takes
    the first decode step.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._start = model, start_token(model)
        self._encoding = [_EncoderBlock(block) for block in model.encoder.block]
        self._decoding: list[Any] = [_DecoderBlock(block) for block in model.decoder.block]
        self.blocks: list[nn.Module] = [*self._encoding, *self._decoding]
        self.caches: list[LayerCache] = []

    def allocate(
        self, batch_size: int, beams: int, prompt_tokens: int, new_tokens: int
    ) -> CacheIndex:
        model, config = self._model, self._model.config
        self.caches.clear()
        self._index = index = CacheIndex(batch_size, beams, new_tokens, model.device)
        self._source = CacheIndex(batch_size, 1, prompt_tokens, model.device)
        shape = config.num_heads, config.d_kv, model.shared.weight.dtype
        self.caches += [
            LayerCache.empty(p, *shape) for _ in self._decoding for p in (index, self._source)
        ]
        self._last = torch.zeros_like(index.rows)
        prompts = (index.rows // beams).int()
        self._owners = prompts[:, None].repeat(1, prompt_tokens) if beams > 1 else None
        encoder, decoder = (
            s.block[0].layer[0].SelfAttention for s in (model.encoder, model.decoder)
        )
        self._among_prompt = encoder.compute_bias(prompt_tokens, prompt_tokens).contiguous()
        self._by_distance = decoder.compute_bias(new_tokens, 1)[0, :, :, 0].contiguous()
        return index

    def prefill(self, ids: Tensor, lengths: Tensor) -> Tensor:
        encoder, width = self._model.encoder, ids.shape[1]
        pads = torch.arange(width, device=ids.device) >= lengths[:, None, None, None]
        bias = torch.where(pads, -torch.inf, self._among_prompt[..., :width, :width])
        hidden = encoder.embed_tokens(ids)
        for layer in self._encoding:
            hidden = layer(hidden, bias)
        hidden = encoder.final_layer_norm(hidden)
        for block, layer_cache in zip(self._decoding, self.caches[1::2], strict=True):
            cross = block.cross.EncDecAttention
            layer_cache.keys[:, :, :width] = _by_head(cross.k(hidden), cross)
            layer_cache.values[:, :, :width] = _by_head(cross.v(hidden), cross)
        self._last.view(len(ids), -1).copy_(lengths[:, None] - 1)
        return self.decode(self.rewind(ids, lengths).expand(-1, self._index.beams).flatten())

    def rewind(self, ids: Tensor, lengths: Tensor) -> Tensor:
        self._index.begin(torch.zeros_like(lengths))
        return torch.full_like(lengths[:, None], self._start)

    def decode(self, tokens: Tensor) -> Tensor:
        model = self._model
        self._index.claim()
        hidden = model.decoder.embed_tokens(tokens[:, None])
        for block, own, cross in zip(
            self._decoding, self.caches[::2], self.caches[1::2], strict=True
        ):
            source = cross.keys, cross.values, self._last, self._owners
            hidden = block(hidden, own, self._by_distance, source)
        self._index.positions += 1
        hidden = model.decoder.final_layer_norm(hidden)
        if getattr(model.config, "scale_decoder_outputs", False):
            hidden = hidden * model.config.d_model**-0.5
        return model.lm_head(hidden)[:, 0]


class _EncoderBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.own, self.dense = block.layer

    def forward(self, hidden: Tensor, bias: Tensor) -> Tensor:
        attended = scaled_dot_product_attention(*_projections(self.own, hidden), bias, scale=1.0)
        return self.dense(hidden + self.own.SelfAttention.o(attended.transpose(1, 2).flatten(2)))


class _DecoderBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.own, self.cross, self.dense = block.layer

    def forward(
        self, hidden: Tensor, layer_cache: LayerCache, bias: Tensor, source: tuple[Any, ...]
    ) -> Tensor:
        query, key, value = _projections(self.own, hidden)
        attended = layer_cache.attend(query, key, value, 1.0, bias=bias)
        hidden = hidden + self.own.SelfAttention.o(attended.transpose(1, 2).flatten(2))
        cross = self.cross.EncDecAttention
        query = _by_head(cross.q(self.cross.layer_norm(hidden)), cross)[:, :, 0]
        attended = attend_to_cache(query, *source, None, 1.0, NO_WINDOW)
        return self.dense(hidden + cross.o(attended.flatten(1)[:, None]))


def _projections(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    own, normed = layer.SelfAttention, layer.layer_norm(hidden)
    return _by_head(own.q(normed), own), _by_head(own.k(normed), own), _by_head(own.v(normed), own)


def _by_head(projected: Tensor, attention: Any) -> Tensor:
    return projected.unflatten(-1, (attention.n_heads, -1)).transpose(1, 2)
