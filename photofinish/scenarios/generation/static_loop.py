"""Greedy and beam search on a static cache. All state is on the device, so the host never waits."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from photofinish.errors import Unavailable
from photofinish.interfaces import Step
from photofinish.scenarios.generation import t5
from photofinish.scenarios.generation.causal import Causal
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.generation.loops import OnToken, Run

Stepper = Causal | t5.T5


def stepper_for(model: Any) -> Stepper:
    """Returns what runs this model's prefill and decode steps on the static cache."""
    if not model.config.is_encoder_decoder:
        return Causal(model)
    if model.config.model_type in t5.MODEL_TYPES:
        return t5.T5(model)
    raise Unavailable(
        "of the encoder-decoders, the static cache knows only T5 and mT5; "
        "the eager variants and dynamic-int8 run the others through generate"
    )


class StaticLoop:
    """A generation loop on a cache of a fixed size.

    Prompts are padded to the first of the `widths` that holds them. Without widths, a batch is only
    padded to its longest prompt, and the steps can be neither compiled nor replayed.
    """

    def __init__(
        self, stepper: Stepper, batch_size: int, lengths: Lengths, widths: Sequence[int] = ()
    ) -> None:
        self._stepper, self._beams = stepper, lengths.beams
        sizes = lengths.prompt_tokens, lengths.new_tokens
        self._index = stepper.allocate(batch_size, lengths.beams, *sizes)
        self.kv_bytes = sum(layer_cache.nbytes for layer_cache in stepper.caches)
        rows = self._index.rows
        self._ids = rows.new_zeros(batch_size, lengths.prompt_tokens)
        self._lengths = rows.new_ones(batch_size)
        self._tokens, self._written = torch.zeros_like(rows), rows.new_zeros(1)
        self._history = rows.new_zeros(len(rows), self._index.capacity)
        self._scores = rows.new_zeros(batch_size, lengths.beams, dtype=torch.float32)
        self._prefills: dict[int, Step] = {w: functools.partial(self._prefill, w) for w in widths}
        self._decodes: list[Step] = [self._decode] if lengths.new_tokens > 1 else []

    def warm_up(self) -> None:
        """Runs every step once, which compiles it if that is due."""
        for step in [*self._prefills.values(), *self._decodes] if self._prefills else ():
            step()

    def replay_with(self, replay: Callable[[Step], Step]) -> None:
        self._prefills = {width: replay(step) for width, step in self._prefills.items()}
        self._decodes = list(map(replay, self._decodes))

    def request(
        self, ids: Tensor, lengths: Tensor, prefilled: bool = False, forced: bool = False
    ) -> Run:
        def resume() -> Tensor:
            self._begin()
            self._continue_from(self._stepper.rewind(self._ids, self._lengths))
            return self._decodes[0]()

        def run(count: int, on_token: OnToken) -> Tensor:
            for step in [resume if prefilled else read, *self._decodes * (count - 1)]:
                if (chosen := on_token(step())) is not None:
                    self._continue_from(chosen[:, None])
            return self._history[:: self._beams, :count]

        read = functools.partial(self._read, ids, lengths)
        if prefilled:
            read()
        return run

    def stream(self, ids: Tensor, lengths: Tensor, count: int) -> Iterator[Tensor]:
        """Yields each step's greedy tokens on the device. The next step overwrites them."""
        self._read(ids, lengths)
        yield self._tokens
        for step in self._decodes * (count - 1):
            step()
            yield self._tokens

    def _read(self, ids: Tensor, lengths: Tensor) -> Tensor:
        width = ids.shape[1]
        self._ids[:, :width] = ids
        self._lengths.copy_(lengths)
        if not self._prefills:
            return self._prefill(width)
        return next(step for bucket, step in self._prefills.items() if bucket >= width)()

    def _prefill(self, width: int) -> Tensor:
        self._begin()
        return self._choose(self._stepper.prefill(self._ids[:, :width], self._lengths))

    def _decode(self) -> Tensor:
        return self._choose(self._stepper.decode(self._tokens))

    def _begin(self) -> None:
        """Resets the search. The beams are all alike at first, so only one may be continued."""
        self._written.zero_()
        self._scores.fill_(-torch.inf)[:, 0].zero_()

    def _continue_from(self, tokens: Tensor) -> None:
        self._tokens.view(-1, self._beams).copy_(tokens)

    def _choose(self, logits: Tensor) -> Tensor:
        if self._beams == 1:
            torch.argmax(logits, 1, out=self._tokens)
        else:
            sums = logits.log_softmax(1, torch.float32) + self._scores.view(-1, 1)
            scores, best = sums.view(len(self._scores), -1).topk(self._beams)
            firsts = self._index.rows[:: self._beams, None]
            parents = (firsts + best // logits.shape[1]).flatten()
            self._scores.copy_(scores)
            self._continue_from(best % logits.shape[1])
            self._history.copy_(self._history[parents])
            self._index.follow(parents)
        self._history.index_copy_(1, self._written, self._tokens[:, None])
        self._written += 1
        return logits[:: self._beams]
