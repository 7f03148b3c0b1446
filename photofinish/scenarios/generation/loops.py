"""The interface of a generation loop, and a loop that uses Transformers' own `generate`."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig

from photofinish.errors import Unavailable

# This callback gets each new token's logits, with a row for each sequence. It may return the tokens
# to continue from.
OnToken = Callable[[Tensor], Tensor | None]
# This function generates exactly the given number of new tokens for each sequence.
Run = Callable[[int, OnToken], Tensor]


class Loop(Protocol):
    @property
    def kv_bytes(self) -> int: ...

    def request(
        self, ids: Tensor, lengths: Tensor, prefilled: bool = False, forced: bool = False
    ) -> Run:
        """Returns a function that generates from the first `lengths` tokens of each row of `ids`.

        With `prefilled`, the prompts are read at once, and that function only decodes. Unless it is
        `forced`, a loop may keep its logits to itself, and ignore what the callback returns.
        """


class GenerateLoop:
    """Calls `generate` for plain greedy or beam search, with no end token.

    The model's own generation settings are replaced.
    """

    def __init__(self, model: Any, beams: int = 1) -> None:
        self.kv_bytes = 0
        self._model, self._beams = model, beams
        start = {"decoder_start_token_id": start_token(model)} if _encodes(model) else {}
        model.generation_config = GenerationConfig(
            do_sample=False, use_cache=True, pad_token_id=0, return_dict_in_generate=True, **start
        )

    def request(
        self, ids: Tensor, lengths: Tensor, prefilled: bool = False, forced: bool = False
    ) -> Run:
        positions = torch.arange(width := int(lengths.max()), device=ids.device)
        # A causal model continues from the last position, so its prompts are padded on the left.
        positions = positions[None] - (0 if _encodes(self._model) else width - lengths[:, None])
        mask = (positions >= 0) & (positions < lengths[:, None])
        aligned = ids.gather(1, positions.clamp(min=0).expand_as(mask)) * mask
        inputs = {"input_ids": aligned, "attention_mask": mask.long()}
        resume = self._read(inputs) if prefilled else dict

        def run(count: int, on_token: OnToken) -> Tensor:
            output = self.generate(inputs | resume(), count, on_token)
            self.kv_bytes = sum(each.nbytes for each in cached_tensors(output.past_key_values))
            return output.sequences[:, -count:]

        return run

    def generate(self, inputs: dict[str, Any], count: int, on_token: OnToken) -> Any:
        def process(_: Tensor, scores: Tensor) -> Tensor:
            if (forced := on_token(scores[:: self._beams])) is None:
                return scores
            only = forced.repeat_interleave(self._beams)[:, None]
            return torch.full_like(scores, -torch.inf).scatter_(1, only, 0)

        return self._model.generate(
            **inputs, max_new_tokens=count, num_beams=self._beams, logits_processor=[process]
        )

    def _read(self, inputs: dict[str, Tensor]) -> Callable[[], dict[str, Any]]:
        """Reads the prompts, and returns a function that copies the result for each run.

        The copies share their tensors, which `generate` replaces and never edits.
        """
        if _encodes(self._model):
            encoded = self._model.get_encoder()(**inputs)
            return lambda: {"encoder_outputs": copy.copy(encoded)}
        all_but_last = {name: each[:, :-1] for name, each in inputs.items()}
        cache = self._model.generate(**all_but_last, max_new_tokens=1).past_key_values
        held = [getattr(layer, "keys", None) for layer in getattr(cache, "layers", ())]
        if not held or not all(isinstance(keys, Tensor) for keys in held):
            raise Unavailable("decode alone needs a cache of keys and values; leave out --phase")
        cache.batch_repeat_interleave(self._beams)
        shared = {id(each): each for each in cached_tensors(cache)}
        return lambda: {"past_key_values": copy.deepcopy(cache, dict(shared))}


def padded(prompts: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the `ids` and `lengths` of a request."""
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), batch_first=True)
    return ids.to(device), torch.tensor(list(map(len, prompts)), device=device)


def start_token(model: Any) -> int:
    """Returns the token that an encoder-decoder's output begins with."""
    configs = (model.generation_config, model.config)
    names = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
    found = (getattr(config, name, None) for name in names for config in configs)
    return next((token for token in found if token is not None), 0)


def cached_tensors(cache: Any) -> Iterator[Tensor]:
    """Yields the keys and values in one of Transformers' caches."""
    for part in (getattr(cache, f"{kind}_attention_cache", None) for kind in ("self", "cross")):
        yield from cached_tensors(part) if part is not None else ()
    for layer in getattr(cache, "layers", ()):
        held = (getattr(layer, name, None) for name in ("keys", "values"))
        yield from (each for each in held if isinstance(each, Tensor))


def _encodes(model: Any) -> bool:
    return bool(model.config.is_encoder_decoder)
