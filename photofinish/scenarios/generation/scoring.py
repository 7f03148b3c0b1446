"""Scores a loop by teacher forcing: it is fed a text's tokens in place of its own choices."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from photofinish.scenarios.generation.loops import Loop

LOGITS_KEPT = 256
MAX_CHECKED = 64
# Prompts start this far apart in the text, which wraps around.
STRIDE = 97
# KL divergence needs every logit of a token. Past this many, evenly spaced tokens stand for all.
MAX_KL_LOGITS = 2**27
# A token this far below the likeliest has no weight, and FP16 can hold the difference.
MIN_LOGIT = -60
# A forward pass must give this many of a window's losses, this closely, as a loop gives them.
PROBED_TOKENS, MAX_PROBED_DIFFERENCE = 8, 0.05


class Forced(NamedTuple):
    """The results of teacher forcing, indexed by sequence and token.

    `logits` has those of a few fixed tokens, less their mean.
    """

    guesses: Tensor
    logits: Tensor


class TextScores:
    """The loss and the best guess at each scored token of a text, and the logits at some."""

    def __init__(self, windows: int, width: int, vocabulary_size: int) -> None:
        count = windows * width
        strides = itertools.count(math.ceil(count * vocabulary_size / MAX_KL_LOGITS))
        # A stride that shared a factor with the width would skip the same places in every window.
        self._stride = next(each for each in strides if math.gcd(each, width) == 1)
        self.losses, self.guesses = torch.zeros(count), torch.zeros(count, dtype=torch.int64)
        self.logits = torch.empty(0)

    def add(self, places: Tensor, logits: Tensor, right: Tensor) -> None:
        """Scores a row of logits for each of the tokens at these places in the text."""
        logits = logits.float()
        self.losses[places] = functional.cross_entropy(logits, right, reduction="none").cpu()
        best, guesses = logits.max(1, keepdim=True)
        self.guesses[places] = guesses[:, 0].cpu()
        if not len(self.logits):
            rows = math.ceil(len(self.losses) / self._stride)
            self.logits = torch.zeros(rows, logits.shape[1], dtype=torch.float16)
        kept = places % self._stride == 0
        below_best = (logits - best)[kept.to(logits.device)].clamp(min=MIN_LOGIT)
        self.logits[places[kept] // self._stride] = below_best.half().cpu()


def force(loop: Loop, ids: Tensor, lengths: Tensor, targets: Tensor) -> Forced:
    steps: list[tuple[Tensor, ...]] = []

    def on_token(logits: Tensor) -> Tensor:
        kept = logits[:MAX_CHECKED, :: max(logits.shape[1] // LOGITS_KEPT, 1)].float()
        steps.append((logits.argmax(1), kept - kept.mean(1, keepdim=True)))
        return targets[:, len(steps) - 1]

    loop.request(ids, lengths, forced=True)(targets.shape[1], on_token)
    return Forced(*(torch.stack(each, 1).cpu() for each in zip(*steps, strict=True)))


def largest_gap(loop: Loop, ids: Tensor, lengths: Tensor, tokens: Tensor) -> float:
    """Returns how far below the best logit the worst of these generated tokens is rated."""
    steps, gaps = iter(tokens.to(ids.device).T), []

    def on_token(logits: Tensor) -> Tensor:
        made = next(steps)
        gaps.append((logits.amax(1) - logits.gather(1, made[:, None])[:, 0]).max())
        return made

    loop.request(ids, lengths, forced=True)(tokens.shape[1], on_token)
    return float(torch.stack(gaps).max())


def excerpts(text: Tensor, sequences: Tensor, width: int, skipped: Tensor | int = 0) -> Tensor:
    starts = sequences * STRIDE + skipped
    return text[(starts[:, None] + torch.arange(width)) % len(text)]


def force_padded(
    loop: Loop, text: Tensor, batch_size: int, prompt: int, new: int, device: torch.device
) -> Forced:
    """Scores a batch of prompts of different lengths.

    A sequence is the same at any batch size, and the first one has the full length.
    """
    sequences = torch.arange(batch_size)
    lengths = prompt - sequences * (prompt // 3 + 1) % prompt
    batch = excerpts(text, sequences, prompt), lengths, excerpts(text, sequences, new, lengths)
    return force(loop, *(each.to(device) for each in batch))


def force_windows(
    loop: Loop, windows: Tensor, batch_size: int, given: int, vocabulary_size: int
) -> TextScores:
    """Scores all but the first `given` tokens of each window, through the loop's own steps."""
    width = windows.shape[1] - given
    scores = TextScores(len(windows), width, vocabulary_size)
    for start in range(0, len(windows), batch_size):
        batch = windows[torch.arange(start, start + batch_size) % len(windows)]
        firsts = torch.arange(start, min(start + batch_size, len(windows))) * width
        _force_batch(loop, batch, given, firsts, scores)
    return scores


def _force_batch(loop: Loop, batch: Tensor, given: int, firsts: Tensor, scores: TextScores) -> None:
    steps = enumerate(batch[:, given:].T)

    def on_token(logits: Tensor) -> Tensor:
        step, right = next(steps)
        scores.add(firsts + step, logits[: len(firsts)], right[: len(firsts)])
        return right

    run = loop.request(batch[:, :given], torch.full_like(batch[:, 0], given), forced=True)
    run(batch.shape[1] - given, on_token)


def whole_windows(model: Any, windows: Tensor, vocabulary_size: int) -> TextScores:
    """Scores all but the first token of each window, in one forward pass of a causal model."""
    width = windows.shape[1] - 1
    scores = TextScores(len(windows), width, vocabulary_size)
    for index, window in enumerate(windows):
        logits = model(input_ids=window[None], use_cache=False).logits[0, :width]
        scores.add(index * width + torch.arange(width), logits, window[1:])
    return scores


def scores_whole_windows(model: Any, loop: Loop, windows: Tensor, vocabulary_size: int) -> bool:
    """Tells whether a forward pass scores as the loop does. One that looks ahead would not."""
    probe = windows[:1, : PROBED_TOKENS + 1]
    stepped = force_windows(loop, probe, 1, 1, vocabulary_size).losses
    whole = whole_windows(model, probe, vocabulary_size).losses
    return bool((stepped - whole).abs().mean() <= MAX_PROBED_DIFFERENCE)
