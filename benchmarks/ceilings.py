"""Measure the GPU's peak rate of arithmetic, and count the arithmetic that a model needs."""

import statistics

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain_gpu import model_and_inputs

SIDE = 8192


def peak_tflops(precision: str) -> float:
    """Time a large matrix product, repeated for long enough to reach the GPU's power limit."""
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}[precision]
    a, b = torch.randn(2, SIDE, SIDE, device="cuda").to(dtype)
    one = torch.ones((), device="cuda")
    times_ms = []
    for _ in range(200):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        if precision == "fp8":
            torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float16, use_fast_accum=True)
        else:
            torch.mm(a, b.T)
        end.record()
        end.synchronize()
        times_ms.append(start.elapsed_time(end))
    return 2 * SIDE**3 / statistics.median(times_ms) / 1e9


def flops_per_example(name: str) -> int:
    """Count the operations in the model's matrix products, convolutions and attention."""
    module, batches = model_and_inputs(name, 1, "cuda")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(**batches[0])
    return counter.get_total_flops()
