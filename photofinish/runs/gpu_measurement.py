"""Runs `photofinish measure-gpu`, which times a spread of operators for estimates to learn from."""

import collections
import contextlib
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from photofinish.errors import InputError, RowFailure
from photofinish.estimation import calls, gpus, roofline
from photofinish.estimation.learned import measurements
from photofinish.estimation.learned.measurements import Gpu, Measurements, Series, Timing
from photofinish.estimation.trace import Operator
from photofinish.measure.progress import Progress
from photofinish.processes.worker import ForkServer
from photofinish.request import Request
from photofinish.results.stats import digits
from photofinish.runs.calls import check
from photofinish.runs.server import load_for_estimates
from photofinish.storage.paths import gpus_folder

LAYERS = 6000
MAX_WORKERS, MB_FOR_A_WORKER = 12, 6000
MIN_TIMED_SHARE = 0.8


def measure_gpu(
    name: str | None, device: str, overwrite: bool, server: ForkServer, layers: int = LAYERS
) -> Path:
    """Measures a GPU of this machine, and returns the file that its times were written to."""
    request = Request(models=(), devices=(device,))
    _, _, machine = server.call(check(request))
    if not machine.gpu:
        raise InputError("there is no GPU to measure here; `photofinish doctor` says why")
    full_name, memory_mb, capability = server.call(calls.describe_gpu(device))
    name = name or gpus.short_name(full_name)
    if not re.fullmatch("[a-z0-9][a-z0-9-]{0,59}", name):
        raise InputError(f"{name!r} cannot name a GPU; give --name up to 60 letters, digits and -")
    if (path := gpus_folder() / f"{name}.json").exists() and not overwrite:
        raise InputError(f"{path} exists; add --overwrite to measure again, or give another --name")
    path.parent.mkdir(parents=True, exist_ok=True)
    load_for_estimates(request, server)
    count = max(min(machine.cores or 1, MAX_WORKERS, memory_mb // MB_FOR_A_WORKER), 1)
    with contextlib.closing(Progress()) as progress:
        progress.note(f"Drawing {layers:,} layers")
        operators = _drawn(layers, capability, count, server)
        progress.note(f"Timing their {len(operators):,} operators on the {full_name}")
        series = _timed(operators, device, count, server, progress)
    measured = Measurements(
        device=full_name,
        host=machine.cpu,
        torch=machine.versions["torch"],
        data_sheet=gpus.DATA_SHEETS.get(name) or implied_data_sheet(series, memory_mb, capability),
        transfer_gb_s=digits(server.call(calls.time_transfer(device)), 3),
        series=series,
    )
    measurements.write(measured, path)
    return path


def implied_data_sheet(
    series: Sequence[Series], memory_mb: int, capability: tuple[int, int]
) -> Gpu:
    """Gives the rates at which the roofline meets the fastest products and the largest traffic."""

    def timings(family: str, *kinds: str) -> list[Timing]:
        chosen = (each for each in series if each.family == family and each.arithmetic in kinds)
        return [timing for each in chosen for timing in each.timings]

    def tflops(*kinds: str) -> float:
        best = max(each.flops / each.device_us / 1e6 for each in timings("product", *kinds))
        return digits(best / roofline.COMPUTE_SHARE, 3)

    # Smaller tensors would stay in the GPU's cache.
    streams = sorted(timings("elementwise", "fp32"), key=lambda each: -each.traffic_bytes)
    largest = streams[: len(streams) // 20 + 1]
    gb_s = statistics.median_high(each.traffic_bytes / each.device_us / 1e3 for each in largest)
    rates = tflops("fp32"), tflops("fp32", "tf32"), tflops("fp32", "fp16", "bf16")
    return Gpu(memory_mb, capability, digits(gb_s / roofline.BANDWIDTH_SHARE, 3), rates)


def _drawn(
    layers: int, capability: tuple[int, int], count: int, server: ForkServer
) -> list[Operator]:
    """Lists the layers' distinct operators, in an order that does not depend on the workers."""
    hardware = gpus.on_gpu(capability, None)
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(server.spawn()) for _ in range(count)]
        for first, worker in enumerate(workers):
            worker.start(calls.draw_operators(range(first, layers, count), hardware))
        drawn = [worker.result() for worker in workers]
    distinct = {(e.name, e.arithmetic, e.signature, e.traffic_bytes): e for d in drawn for e in d}
    return [distinct[key] for key in sorted(distinct)]


def _timed(
    operators: Sequence[Operator], device: str, count: int, server: ForkServer, progress: Progress
) -> list[Series]:
    """Times the operators in one worker at a time.

    A first call can take cuDNN a second, so the workers make all of those side by side before.
    """
    shares = [[each.call for each in operators[first::count]] for first in range(count)]
    costs: dict[bytes, roofline.Cost | str] = {}
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(server.spawn()) for _ in shares]
        for worker, share in zip(workers, shares, strict=True):
            worker.start(calls.warm_operators(share, device))
        for worker, share in zip(workers, shares, strict=True):
            with _unless_it_dies(share, costs):
                worker.result()
        for worker, share in zip(workers, shares, strict=True):
            progress.note(f"  {len(costs):,} of {len(operators):,} are done")
            with _unless_it_dies(share, costs), worker:
                costs |= worker.call(calls.time_operators(share, device, 1)) if worker.alive else {}
    reasons = [each for each in costs.values() if isinstance(each, str)]
    if len(reasons) > (1 - MIN_TIMED_SHARE) * len(costs):
        raise RowFailure("failed", f"{len(reasons):,} operators failed, as in: {reasons[0]}")
    if reasons:
        progress.note(f"{len(reasons):,} operators are left out, as in: {reasons[0]}")
    return series_of(operators, costs)


@contextlib.contextmanager
def _unless_it_dies(share: list[bytes], costs: dict[bytes, roofline.Cost | str]) -> Iterator[None]:
    """Leaves out the share of a worker that fails, so that the others' minutes are not lost."""
    try:
        yield
    except RowFailure as failure:
        costs |= dict.fromkeys(share, failure.reason)


def series_of(
    operators: Sequence[Operator], costs: Mapping[bytes, roofline.Cost | str]
) -> list[Series]:
    """Groups the operators that were timed by everything but their sizes."""
    groups = collections.defaultdict(list)
    for each in operators:
        if isinstance(cost := costs[each.call], roofline.Cost):
            family, layout, sizes = each.signature
            host_us, device_us = (max(digits(1e3 * ms, 3), 0.1) for ms in cost)
            timing = Timing(sizes, each.flops, each.traffic_bytes, host_us, device_us)
            groups[each.name, family, each.arithmetic, layout].append(timing)
    return [Series(*key, timings) for key, timings in groups.items()]
