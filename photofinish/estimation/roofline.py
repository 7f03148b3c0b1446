"""Computes a trace's time, from each operator's arithmetic and traffic or its measured time."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from photofinish.estimation.gpus import Gpu
from photofinish.estimation.trace import Operator, Trace
from photofinish.results.schema import Work
from photofinish.results.stats import digits

# A plain copy and a large matrix product reach these shares of the data sheet's rates on an H100
# and an H200.
BANDWIDTH_SHARE, COMPUTE_SHARE = 0.9, 0.8
# Fused attention reaches this share of a large product's rate, since it also computes a softmax in
# both passes.
ATTENTION_SHARE = 0.45
# Any kernel takes this long on the GPU, and eager PyTorch takes this long to launch it.
KERNEL_MS, LAUNCH_MS = 0.002, 0.01


class Cost(NamedTuple):
    host_ms: float
    device_ms: float


def roofline_ms(trace: Trace, gpu: Gpu) -> float:
    fp32, tf32, half = gpu.tflops

    def cost(operator: Operator) -> Cost:
        tflops = {"fp32": fp32, "tf32": tf32}.get(operator.arithmetic, half) * COMPUTE_SHARE
        compute_ms = operator.flops / tflops / 1e9 / (ATTENTION_SHARE if operator.attention else 1)
        memory_ms = operator.traffic_bytes / (gpu.bandwidth_gb_s * BANDWIDTH_SHARE) / 1e6
        return Cost(LAUNCH_MS, KERNEL_MS + max(compute_ms, memory_ms))

    return step_ms(trace, cost)


def step_ms(trace: Trace, cost: Callable[[Operator], Cost]) -> float:
    """Adds up the operators' costs, allowing for the host to run ahead of the device."""
    costs = [(trace.repeats.get(each.phase, 1), cost(each)) for each in trace.operators]
    if trace.steps_overlap:
        return digits(max(map(sum, zip(*(each for _, each in costs), strict=True))), 4)
    host_ms = device_ms = 0.0
    for repeats, each in costs:
        host_ms += repeats * each.host_ms
        device_ms = max(device_ms + repeats * each.device_ms, host_ms + each.device_ms)
    return digits(device_ms, 4)


def work_of(trace: Trace, bandwidth_gb_s: float, tflops: Mapping[str, float]) -> Work:
    """Adds up the shortest time of each operator under measured ceilings.

    An operator counts as compute or as memory time, whichever limits it.
    """

    def compute_ms(operator: Operator) -> float:
        return operator.flops and operator.flops / tflops[operator.arithmetic] / 1e9

    def memory_ms(operator: Operator) -> float:
        return operator.traffic_bytes / bandwidth_gb_s / 1e6

    def min_ms(operators: Iterable[Operator]) -> float:
        return digits(sum(max(compute_ms(each), memory_ms(each)) for each in operators), 4)

    every = trace.operators
    needed = [each for each in every if each.flops and not each.recomputed]
    flops = sum(each.flops for each in needed)
    return Work(
        flops=flops,
        bytes=sum(each.traffic_bytes for each in every),
        operators=len(every),
        tflops=digits(flops / sum(map(compute_ms, needed)) / 1e9, 4) if flops else None,
        bandwidth_gb_s=bandwidth_gb_s,
        compute_ms=min_ms(each for each in every if compute_ms(each) > memory_ms(each)),
        memory_ms=min_ms(each for each in every if compute_ms(each) <= memory_ms(each)),
    )
