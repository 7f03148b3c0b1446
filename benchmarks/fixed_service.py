"""A model whose every call takes a known time."""

import time

import torch

SERVICE_MS, STALL_MS = 5.0, 200.0


class FixedService(torch.nn.Module):
    """Its call number `stalls_at`, if it has one, takes `STALL_MS` longer."""

    def __init__(self, stalls_at: int | None = None) -> None:
        super().__init__()
        self.layer, self.calls, self.stalls_at = torch.nn.Linear(4, 4), [0], stalls_at

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        self.calls[0] += 1
        stall_ms = STALL_MS if self.calls[0] == self.stalls_at else 0
        end, outputs = time.perf_counter() + (SERVICE_MS + stall_ms) / 1e3, self.layer(values)
        while time.perf_counter() < end:
            pass
        return outputs


def steady() -> torch.nn.Module:
    return FixedService()


def stalling() -> torch.nn.Module:
    return FixedService(stalls_at=300)
