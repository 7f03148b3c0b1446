"""Run a peer's command in the peer's environment, and pause it at each cell's timing loop.

At a pause, this script writes a line and then reads counts of calls. For each count, it runs the
peer's loop with the peer's own clock and writes the times in ms. A count of 0 ends the pause.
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


def pause_optimum_benchmark(channel: TextIO) -> None:
    from optimum_benchmark.scenarios.inference.scenario import InferenceScenario

    original = InferenceScenario.run_inference_latency_tracking

    def paused(scenario: Any) -> None:
        def loop(calls: int) -> list[float]:
            scenario.config.iterations = calls
            original(scenario)
            return scenario.report.forward.latency.values

        serve(channel, loop)

    InferenceScenario.run_inference_latency_tracking = paused


def pause_timeit(channel: TextIO) -> None:
    original = timeit.repeat

    def paused(call: Callable[[], object], repeat: int, number: int) -> list[float]:
        # On a CPU, the script's dry run has no repeats.
        if repeat:
            serve(channel, lambda calls: original(call, repeat=calls, number=number))
        return original(call, repeat=min(repeat, 1), number=number)

    timeit.repeat = paused  # type: ignore[assignment]


PAUSES = {"optimum_benchmark": pause_optimum_benchmark, "onnxruntime": pause_timeit}

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    main = sys.argv.pop(1)
    PAUSES[main.split(".")[0]](answers)
    pkgutil.resolve_name(main)()
