"""Gives the inputs of a language model's layers on a text, for methods that calibrate on them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from photofinish.loading.language_config import context_of
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.generation.loops import Loop

SEQUENCES, WIDTH, BATCH_SIZE = 32, 256, 16


class _Reached(Exception):
    """Ends a forward pass at the layer whose input is wanted."""


class LayerInputs:
    """Runs a causal model on `text`, or if that is empty on a text that the model writes itself.

    Such a text starts from the tokens of `openings`, and is the same every time.
    """

    def __init__(
        self,
        model: Any,
        make_loop: Callable[[int, Lengths], Loop],
        openings: Sequence[int],
        text: Sequence[int] | None,
    ) -> None:
        self._make_loop, self._openings, self._text = make_loop, openings, text
        self._device = model.device
        self._width = min(WIDTH, (context_of(model.config) or WIDTH + 1) - 1)

    def of(self, layer: nn.Module) -> Iterator[Tensor]:
        """Yields the rows that reach a layer, in the model as it is by now."""
        rows: list[Tensor] = []

        def stop(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            rows.append(args[0].reshape(-1, args[0].shape[-1]))
            raise _Reached

        for ids in self._ids.split(BATCH_SIZE):
            loop = self._make_loop(len(ids), Lengths(prompt_tokens=ids.shape[1], new_tokens=1))
            with layer.register_forward_pre_hook(stop), contextlib.suppress(_Reached):
                loop.request(ids, torch.full_like(ids[:, 0], ids.shape[1]))(1, lambda _: None)
            if rows:
                yield rows.pop()

    @functools.cached_property
    def _ids(self) -> Tensor:
        if not self._text:
            return self._sampled()
        text = torch.tensor(self._text[: SEQUENCES * self._width], device=self._device)
        width = min(self._width, len(text))
        return text[: len(text) // width * width].view(-1, width)

    def _sampled(self) -> Tensor:
        generator, drawn = torch.Generator(self._device).manual_seed(0), []

        def draw(logits: Tensor) -> Tensor:
            chances = logits.softmax(1, dtype=torch.float32)
            drawn.append(chances.multinomial(1, generator=generator)[:, 0])
            return drawn[-1]

        openings = torch.tensor(self._openings, device=self._device)
        first = openings[torch.arange(SEQUENCES) % len(openings), None]
        loop = self._make_loop(SEQUENCES, Lengths(prompt_tokens=1, new_tokens=self._width))
        loop.request(first, torch.ones_like(first[:, 0]), forced=True)(self._width, draw)
        return torch.stack(drawn, 1)
