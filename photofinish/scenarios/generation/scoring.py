"""Scores a loop by teacher forcing: it is fed a text's tokens in place of its own choices."""

from typing import NamedTuple

import torch
from torch import Tensor

from photofinish.scenarios.generation.loops import Loop

LOGITS_KEPT = 256
MAX_CHECKED = 64
# Prompts start this far apart in the text, which wraps around.
STRIDE = 97


class Forced(NamedTuple):
    """The results of teacher forcing, indexed by sequence and token.

    `logits` has those of a few fixed tokens, less their mean.
    """

    losses: Tensor
    guesses: Tensor
    logits: Tensor


def force(loop: Loop, ids: Tensor, lengths: Tensor, targets: Tensor) -> Forced:
    steps: list[tuple[Tensor, ...]] = []

    def on_token(logits: Tensor) -> Tensor:
        right, logits = targets[:, len(steps)], logits.float()
        losses = torch.nn.functional.cross_entropy(logits, right, reduction="none")
        kept = logits[:MAX_CHECKED, :: max(logits.shape[1] // LOGITS_KEPT, 1)]
        steps.append((losses, logits.argmax(1), kept - kept.mean(1, keepdim=True)))
        return right

    loop.request(ids, lengths)(targets.shape[1], on_token)
    return Forced(*(torch.stack(each, 1).cpu() for each in zip(*steps, strict=True)))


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
    loop: Loop, windows: Tensor, batch_size: int, given: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns the losses and guesses for all but the first `given` tokens of each window."""
    found = []
    for start in range(0, len(windows), batch_size):
        batch = windows[torch.arange(start, start + batch_size) % len(windows)].to(device)
        lengths = torch.full((batch_size,), given, device=device)
        found.append(force(loop, batch[:, :given], lengths, batch[:, given:])[:2])
    losses, guesses = (torch.cat(e)[: len(windows)].flatten() for e in zip(*found, strict=True))
    return losses, guesses
