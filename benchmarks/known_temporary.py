"""A model whose memory is known: next to no weights, and one temporary of 256 MB."""

import torch

TEMPORARY_MB = 256


class KnownTemporary(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        temporary = torch.ones(TEMPORARY_MB * 2**18, dtype=torch.float32, device=x.device)
        return x * temporary[:1].to(x.dtype)


def build() -> torch.nn.Module:
    return KnownTemporary()
