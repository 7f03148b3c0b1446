"""Modules with the habits that fool a naive check, and seeded mixtures of them."""

import random

import numpy as np
import torch
from torch import nn


class Scorer(nn.Module):
    """Scores 8 features with a small network. `finish` gets the inputs and that network."""

    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(1)
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
        self.finish = finish

    def forward(self, x):
        return self.finish(x, self.net)


class RunningTotal(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 4)
        self.total = torch.zeros(4)

    def forward(self, x):
        scores = self.layer(x)
        self.total = self.total + scores.mean(0)
        return scores + self.total


class CountsInABuffer(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return super().forward(x) + self.calls.add_(1)


class FrozenConfig(dict):
    def update(self, *_):
        raise TypeError("it is frozen")

    clear = update


class Idiomatic(nn.Module):
    """Has several habits of real code, none of which changes its answers."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.weight_norm(nn.Linear(8, 4).double())
        self.config = FrozenConfig(scale=2)
        self.generator = np.random.default_rng()

    def train(self, mode=True):
        super().train(mode)

    def forward(self, x):
        assert len(x) == 1
        return self.layer(x) * self.config["scale"]


def idiomatic():
    torch.manual_seed(0)
    return Idiomatic()


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 3)

    def forward(self, input_ids, attention_mask, decoder_input_ids):
        source = self.table(input_ids) * attention_mask[..., None]
        return self.table(decoder_input_ids) + source.sum(1, True), source, source[None]


class Tagger(nn.Module):
    """Token 0 is padding, which PyTorch's fused encoder answers with zeros and a graph does not."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 16)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, batch_first=True), 1)

    def forward(self, tokens):
        return self.encoder(self.table(tokens), src_key_padding_mask=tokens.eq(0))


class Mixture(nn.Module):
    """A seeded choice of types, masks, branches, in-place operators and further outputs."""

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed).choice
        torch.manual_seed(seed)
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 4)
        self.offset = draw([0, 0, 0, 3.0, 1e9])
        self.dtype = torch.float64 if self.offset else draw([torch.float32] * 4 + [torch.bfloat16])
        self.fill = draw([None, -1e4, -1e9, -torch.inf])
        self.branch = draw([None, None, "where", "if", "rare if", "item"])
        self.in_place = draw([None, None, "hidden", "input"])
        self.further = draw([None, "tuple", "dict"])
        self.to(self.dtype)

    @property
    def is_plain(self):
        return not self.offset and self.branch in (None, "where") and self.in_place != "input"

    def inputs(self, count, scale=1):
        return (torch.randn(count, 8, dtype=torch.float64) * scale + self.offset).to(self.dtype)

    def forward(self, x):
        x = x.sub_(self.offset) if self.in_place == "input" else x - self.offset
        hidden = self.body(x)
        hidden = hidden.relu_() if self.in_place == "hidden" else hidden.tanh()
        if self.branch == "where":
            hidden = torch.where(hidden > 0, hidden, hidden * 2)
        elif self.branch == "item":
            hidden = hidden / max(x.abs().max().item(), 7)
        elif self.branch and x.abs().max() > (7 if self.branch == "if" else 5000):
            hidden = -hidden
        scores = self.head(hidden)
        if self.fill:
            scores = scores.masked_fill(x[:, :4] > 1, self.fill)
        if self.further == "dict":
            return {"logits": scores, "features": hidden}
        return (scores, hidden) if self.further else scores
