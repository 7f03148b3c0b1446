"""A GPU's energy and state, from NVML, under a steady stream of calls."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pynvml

from photofinish.measure import clock
from photofinish.results.schema import Reading

# The energy counter moves only about ten times a second, so it is timed from one move to another.
SETTLE_S, POLL_S, READING_S = 0.3, 0.004, 0.1
# The bits of nvmlClocksEventReasons that slow a busy GPU.
THROTTLES = {
    0x02: "clock setting",
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x10: "sync boost",
    0x20: "thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
    0x100: "display clock",
    0x200: "board limit",
    0x400: "reliability",
}


def watch(
    workload: clock.Workload, uuid: str, seconds: float
) -> tuple[float | None, list[Reading]]:
    """The joules of a call are the whole GPU's, its idle draw included."""
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        return None, []
    calls = 0
    with ThreadPoolExecutor(1) as pool:
        polled = pool.submit(_poll, handle, seconds)
        start = time.perf_counter()
        while not polled.done():
            calls += len(clock.time_calls(workload, 1))
        call_s = (time.perf_counter() - start) / max(calls, 1)
    watts, readings = polled.result()
    return watts and watts * call_s, readings


def _poll(handle: Any, seconds: float) -> tuple[float | None, list[Reading]]:
    start = time.perf_counter()
    readings: list[Reading] = []
    moves: list[tuple[float, int]] = []
    while (now := time.perf_counter() - start) < seconds:
        if not readings or now >= readings[-1].time_s + READING_S:
            readings.append(_reading(handle, now))
        count = _asked(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle) if now > SETTLE_S else 0
        if count and not (moves and count == moves[-1][1]):
            moves.append((time.perf_counter(), count))
        time.sleep(POLL_S)
    if len(moves) < 4:
        return None, readings
    (first, before), (last, after) = moves[1], moves[-1]
    return (after - before) / 1e3 / (last - first), readings


def _reading(handle: Any, time_s: float) -> Reading:
    rates = _asked(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _asked(pynvml.nvmlDeviceGetPowerUsage, handle)
    reasons = _asked(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
    return Reading(
        time_s=round(time_s, 2),
        utilization=None if rates is None else rates.gpu / 100,
        power_w=milliwatts and round(milliwatts / 1e3),
        temperature_c=_asked(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        clock_mhz=_asked(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        top_clock_mhz=_asked(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
        memory_clock_mhz=_asked(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        throttle=[name for bit, name in THROTTLES.items() if reasons & bit],
    )


def _asked(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where this GPU does not tell."""
    with contextlib.suppress(pynvml.NVMLError):
        return query(*arguments)
    return None
