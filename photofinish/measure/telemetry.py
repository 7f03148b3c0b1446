"""Reads a GPU's energy and state from NVML, under a steady stream of calls."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pynvml

from photofinish.measure import clock
from photofinish.results.schema import Reading

# The energy counter ticks only about ten times a second, so it is timed from tick to tick.
SETTLE_S, POLL_S, READING_S = 0.3, 0.004, 0.1
# These bits of nvmlClocksEventReasons slow a busy GPU down.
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
    """Returns the joules of a call and the readings. The joules include the GPU's idle draw."""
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
    ticks: list[tuple[float, int]] = []
    while (now := time.perf_counter() - start) < seconds:
        if not readings or now >= readings[-1].time_s + READING_S:
            readings.append(_reading(handle, now))
        count = (
            _query_or_none(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
            if now > SETTLE_S
            else 0
        )
        if count and not (ticks and count == ticks[-1][1]):
            ticks.append((time.perf_counter(), count))
        time.sleep(POLL_S)
    if len(ticks) < 4:
        return None, readings
    (first, before), (last, after) = ticks[1], ticks[-1]
    return (after - before) / 1e3 / (last - first), readings


def _reading(handle: Any, time_s: float) -> Reading:
    rates = _query_or_none(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _query_or_none(pynvml.nvmlDeviceGetPowerUsage, handle)
    reasons = _query_or_none(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
    return Reading(
        time_s=round(time_s, 2),
        utilization=None if rates is None else rates.gpu / 100,
        power_w=milliwatts and round(milliwatts / 1e3),
        temperature_c=_query_or_none(
            pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU
        ),
        clock_mhz=_query_or_none(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        top_clock_mhz=_query_or_none(
            pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM
        ),
        memory_clock_mhz=_query_or_none(
            pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM
        ),
        throttle=[name for bit, name in THROTTLES.items() if reasons & bit],
    )


def _query_or_none(query: Callable[..., Any], *arguments: Any) -> Any:
    """Runs an NVML query, and returns None if this GPU does not support it."""
    with contextlib.suppress(pynvml.NVMLError):
        return query(*arguments)
    return None
