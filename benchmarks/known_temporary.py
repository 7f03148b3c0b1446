"""A model with known memory use: it has no weights, and allocates 256 MB in each call."""

import torch

TEMPORARY_MB = 256


class KnownTemporary(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        temporary = torch.ones(TEMPORARY_MB * 2**18, dtype=torch.float32, device=x.device)
        return x * temporary[:1].to(x.dtype)


def build() -> torch.nn.Module:
    return KnownTemporary()
