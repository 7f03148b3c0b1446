"""Computes a trace's time, from each operator's arithmetic and traffic or its measured time."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from photofinish.estimation.learned.measurements import Gpu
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
# The host waits when this many of its kernels have yet to run.
QUEUED_KERNELS = 1024


class Cost(NamedTuple):
    host_ms: float
    device_ms: float


class HasWork(Protocol):
    @property
    def flops(self) -> int: ...
    @property
    def traffic_bytes(self) -> int: ...
    @property
    def arithmetic(self) -> str: ...


def kernel_ms(work: HasWork, gpu: Gpu, is_attention: bool = False) -> float:
    """Returns the time of one kernel that is limited only by arithmetic or by memory traffic."""
    fp32, tf32, half = gpu.tflops
    tflops = {"fp32": fp32, "tf32": tf32}.get(work.arithmetic, half) * COMPUTE_SHARE
    compute_ms = work.flops / tflops / 1e9 / (ATTENTION_SHARE if is_attention else 1)
    memory_ms = work.traffic_bytes / (gpu.bandwidth_gb_s * BANDWIDTH_SHARE) / 1e6
    return KERNEL_MS + max(compute_ms, memory_ms)


def roofline_ms(trace: Trace, gpu: Gpu) -> float:
    def cost(operator: Operator) -> Cost:
        return Cost(LAUNCH_MS, kernel_ms(operator, gpu, operator.signature.family == "attention"))

    return step_ms(trace, cost)


def step_ms(trace: Trace, cost: Callable[[Operator], Cost], transfer_ms: float = 0) -> float:
    """Adds up the operators' costs, allowing for the host to run ahead of the device.

    Where steps overlap, this is the time that a further step adds.
    """
    costs = [(trace.repeats.get(e.phase, 1), e.waits, cost(e)) for e in trace.operators]
    host_ms = device_ms = before_ms = 0.0
    ends_ms = collections.deque([0.0] * QUEUED_KERNELS, maxlen=QUEUED_KERNELS)
    for _ in range(3 if trace.steps_overlap else 1):
        before_ms, device_ms = device_ms, max(device_ms, host_ms) + transfer_ms
        for repeats, waits, each in costs:
            host_ms = max(host_ms, ends_ms[-1] if waits else ends_ms[0])
            host_ms += repeats * each.host_ms
            device_ms = max(device_ms + repeats * each.device_ms, host_ms + each.device_ms)
            ends_ms.append(device_ms)
    return digits(device_ms - before_ms, 4)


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
