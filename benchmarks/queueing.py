"""Hold the load generator against the M/D/1 formula, and plant a stall for it to find."""

from pathlib import Path

import numpy as np

from benchmarks.fixed_service import STALL_MS
from benchmarks.harness import finish
from benchmarks.searching import instead_of_searching
from photofinish.scenarios.capacity.load import poisson_arrivals, run_trial, service_times_ms
from photofinish.scenarios.capacity.search import Search
from photofinish.scenarios.capacity.settings import Setting

MODELS = Path(__file__).with_name("fixed_service.py")
OPTIONS = {"input_shape": 4, "backends": "eager-fp32", "batch_sizes": 1, "examples": 32}
OPTIONS |= {"max_p99_ms": 1000, "device": "cpu", "threads": 1}
REQUESTS, MAX_ERROR = {0.5: 6000, 0.8: 20_000}, 0.1
lines: list[list[object]] = []


def waits(search: Search) -> None:
    with search.exports.pool(search.sound[0], Setting()) as pool:
        planned_ms = np.median(service_times_ms(pool, 1, 3))
        for load, count in REQUESTS.items():
            arrivals_s = poisson_arrivals(count, 0) * planned_ms / load / 1e3
            found = run_trial(pool, Setting(), arrivals_s)
            # Passing a request on takes a little longer when the cores were idle before it.
            wait_ms, service_ms = (
                found.waits_ms.mean(),
                np.mean(found.latencies_ms - found.waits_ms),
            )
            load *= service_ms / planned_ms
            right_ms = load * service_ms / (2 * (1 - load))
            name = f"mean wait at {load:.0%} load, with a service of {service_ms:.2f} ms"
            met = abs(wait_ms / right_ms - 1) <= MAX_ERROR
            lines.append([name, f"{wait_ms:.2f} ms", f"{right_ms:.2f} ms", met])


def stall(search: Search) -> None:
    with search.exports.pool(search.sound[0], Setting()) as pool:
        arrivals_ms = poisson_arrivals(600, 0) * 10
        latencies_ms = run_trial(pool, Setting(), arrivals_ms / 1e3).latencies_ms
    first = int(np.argmax(latencies_ms >= STALL_MS))
    left_ms = arrivals_ms[first] + STALL_MS - arrivals_ms[first:]
    behind, shown = (left_ms > 0).sum(), (latencies_ms[first:] >= left_ms)[left_ms > 0].sum()
    lines.append(["requests that show the stall", shown, behind, shown == behind > 1])


if __name__ == "__main__":
    instead_of_searching(f"{MODELS}:steady", waits, **OPTIONS)
    instead_of_searching(f"{MODELS}:stalling", stall, **OPTIONS)
    finish(["check", "measured", "expected"], lines)
