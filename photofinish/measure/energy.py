"""A GPU's energy for one call, from NVML's counter, under a steady stream of calls."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pynvml

from photofinish.measure import clock

# The counter moves only about ten times a second, so it is timed from one move to another.
SETTLE_S, WINDOW_S, POLL_S = 0.3, 0.7, 0.004


def joules_per_call(workload: clock.Workload, uuid: str) -> float | None:
    """The whole GPU's, its idle draw included. None where the GPU has no such counter."""
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    except pynvml.NVMLError:
        return None
    samples_ms: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        watts = pool.submit(_watts, lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle))
        start = time.perf_counter()
        while not watts.done():
            samples_ms += clock.time_calls(workload, 1)
        call_s = (time.perf_counter() - start) / max(len(samples_ms), 1)
    found = None if watts.exception() else watts.result()
    return found and found * call_s


def _watts(millijoules: Callable[[], Any]) -> float | None:
    time.sleep(SETTLE_S)
    moves = [(time.perf_counter(), millijoules())]
    while time.perf_counter() < moves[0][0] + WINDOW_S:
        time.sleep(POLL_S)
        if (count := millijoules()) != moves[-1][1]:
            moves.append((time.perf_counter(), count))
    if len(moves) < 4:
        return None
    (start, before), (end, after) = moves[1], moves[-1]
    return (after - before) / 1e3 / (end - start)
