"""Runs a peer's command in the peer's environment, and holds it at each cell's timing loop.

There it writes a line, and then runs that loop, with the peer's own clock, once for each count of
calls that it reads, and writes the times in ms. A count of 0 lets it go on to the next cell.
"""

import json
import os
import pkgutil
import sys
import timeit
from collections.abc import Callable
from typing import Any, TextIO


def serve(channel: TextIO, loop: Callable[[int], list[float]]) -> None:
    print([], file=channel, flush=True)
    while calls := int(input()):
        print(json.dumps([seconds * 1e3 for seconds in loop(calls)]), file=channel, flush=True)


def hold_optimum_benchmark(channel: TextIO) -> None:
    from optimum_benchmark.scenarios.inference.scenario import InferenceScenario

    original = InferenceScenario.run_inference_latency_tracking

    def held(scenario: Any) -> None:
        def loop(calls: int) -> list[float]:
            scenario.config.iterations = calls
            original(scenario)
            return scenario.report.forward.latency.values

        serve(channel, loop)

    InferenceScenario.run_inference_latency_tracking = held


def hold_timeit(channel: TextIO) -> None:
    original = timeit.repeat

    def held(call: Callable[[], object], repeat: int, number: int) -> list[float]:
        # On a CPU, the script's dry run has no repeats.
        if repeat:
            serve(channel, lambda calls: original(call, repeat=calls, number=number))
        return original(call, repeat=min(repeat, 1), number=number)

    timeit.repeat = held  # type: ignore[assignment]


HOLDS = {"optimum_benchmark": hold_optimum_benchmark, "onnxruntime": hold_timeit}

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    main = sys.argv.pop(1)
    HOLDS[main.split(".")[0]](answers)
    pkgutil.resolve_name(main)()
