"""Measures a device's ceilings: its best memory bandwidth and its best rate of arithmetic."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from photofinish.measure import clock
from photofinish.results.stats import digits

SPAN_MS = 250.0
# These sizes are keyed by device type. The buffers are far larger than any cache.
BUFFER_BYTES = {"cpu": 2**29, "cuda": 2**30}
SIDES = {"cpu": 1024, "cuda": 8192}
# A GPU's call is repeated, so that launching and waiting are a small part of it.
REPEATS = {"cpu": 1, "cuda": 8}


@dataclass
class Repeated:
    """A workload that calls one function over and over."""

    function: Callable[[], object]
    device: torch.device
    scored_batches: int = 0
    ran: dict[str, Any] = field(default_factory=dict)

    def stage(self, batches: Iterable[int]) -> None:
        pass

    def step(self) -> None:
        for _ in range(REPEATS[self.device.type]):
            self.function()

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def outputs(self) -> clock.Outputs:
        return []


def bandwidth_gb_s(device: torch.device) -> float:
    """Returns the best GB/s of a copy, counting reads and writes, and of two ways to read."""
    pair = torch.ones(2, BUFFER_BYTES[device.type] // 4, device=device)
    matrix = pair.view(-1, 4096)
    passes = (lambda: pair[0].copy_(pair[1]), pair.sum, lambda: matrix @ matrix[0])
    return digits(pair.nbytes / min(_fastest_ms(each, device) for each in passes) / 1e6, 4)


def tflops(device: torch.device, dtype: torch.dtype) -> float:
    side = SIDES[device.type]
    a, b = torch.randn(2, side, side, device=device).to(dtype)
    return digits(2 * side**3 / _fastest_ms(lambda: a @ b.T, device) / 1e9, 4)


def measured(device: str, threads: int, kind: str) -> float:
    """Measures the GB/s of `bandwidth`, or the TFLOP/s of a kind of arithmetic.

    It changes PyTorch's global settings, so it needs a worker of its own.
    """
    torch.set_num_threads(threads)
    torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
    target = torch.device(device)
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(kind, torch.float32)
    return bandwidth_gb_s(target) if kind == "bandwidth" else tflops(target, dtype)


def _fastest_ms(function: Callable[[], object], device: torch.device) -> float:
    workload = Repeated(function, device)
    samples_ms = clock.time_calls(workload, clock.MIN_WARM_CALLS)
    samples_ms += clock.time_calls(workload, math.floor(SPAN_MS / min(samples_ms)))
    return min(samples_ms) / REPEATS[device.type]
