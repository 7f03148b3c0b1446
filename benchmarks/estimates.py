"""Compare estimates of training steps with their measurements.

`predict` needs no GPU and writes the estimates. `measure` reads them on their GPU, times the
operators and the steps, and prints the errors. `cost` shows the time and memory of estimating.
"""

import argparse
import resource
import statistics
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.harness import finish
from photofinish.estimation import gpus
from photofinish.estimation.allocator import peak_of
from photofinish.estimation.trace import Case
from photofinish.measure.options import MeasureOptions
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer
from photofinish.report.text import figure
from photofinish.request import Destination, Request
from photofinish.results.schema import MB, Row, read_results
from photofinish.results.writer import open_result_file
from photofinish.runs.estimates import estimate
from photofinish.runs.run import run
from photofinish.runs.server import start_server
from photofinish.scenarios.training.recipes import Recipe
from photofinish.storage import cache


def _case(model: str, batch_size: int, precision: str, **options: Any) -> Request:
    return Request(
        models=(model,),
        batch_sizes=(batch_size,),
        precisions=("fp32", precision),
        checkpointing=(False, True),
        scenario="training",
        random_weights=True,
        **options,
    )


CASES = [
    _case("resnet50", 128, "mixed"),
    _case("vit", 64, "mixed-fp16"),
    _case("bert", 32, "bf16", seq_len=(512,)),
    _case("gpt2", 8, "mixed", seq_len=(1024,)),
    _case("llama3-1b", 4, "mixed", seq_len=(1024,), optimizers=("adam",)),
]
CNNS = ("resnet50",)
MEASURE_OPTIONS = MeasureOptions(
    min_rounds=3, row_budget_ms=0, final_pairs=0, conditions=False, preflight=False
)


def estimates(server: ForkServer, destination: Destination, out: Path) -> list[Row]:
    with open_result_file(out, overwrite=True) as file:
        for case in CASES:
            list(estimate(case, destination, server, file))
        return file.results.rows


def measurements(server: ForkServer, predicted: list[Row], out: Path) -> list[Row]:
    with open_result_file(out, overwrite=True) as file:
        for case in CASES:
            names = tuple(row.backend for row in predicted if row.model in case.models)
            request = replace(case, backends=names, precisions=None, checkpointing=None)
            list(run(replace(request, devices=("cuda",)), MEASURE_OPTIONS, server, file))
        return file.results.rows


def errors(predicted: list[Row], timed: list[Row], measured: list[Row]) -> None:
    by_name = {(row.model, row.backend): row for row in measured}
    found: dict[str, list[float]] = defaultdict(list)
    table = []
    for row, by_operators in zip(predicted, timed, strict=True):
        real = by_name[row.model, row.backend]
        assert real.memory_mb and real.latency_ms, f"{real.model} {real.name}: {real.reason}"
        peak_mb, step_ms = real.memory_mb.max_allocated, real.latency_ms.median
        memory = row.estimate_bytes["total"] / MB / peak_mb - 1
        operators = by_operators.estimate.operators_ms / step_ms - 1
        roofline = row.estimate.roofline_ms / step_ms - 1
        found["CNN" if row.model in CNNS else "transformer"].append(abs(memory))
        found["operators"].append(abs(operators))
        found["roofline"].append(abs(roofline))
        line = {
            "model, batch": f"{row.model}, {row.batch_size}",
            "variant": row.backend,
            "measured MB": figure(peak_mb),
            "error": f"{memory:+.2%}",
            "measured ms": figure(step_ms),
            "by operators": f"{operators:+.2%}",
            "by roofline": f"{roofline:+.2%}",
        }
        table.append(line)
    print(tabulate(table, "keys", "pipe", disable_numparse=True), end="\n\n")
    checks = [
        ("memory of transformers, median", statistics.median(found["transformer"]), 0.01),
        ("memory of transformers, worst", max(found["transformer"]), 0.03),
        ("memory of CNNs, worst", max(found["CNN"]), 0.1),
        ("time by operators, median", statistics.median(found["operators"]), 0.1),
        ("time by roofline, median", statistics.median(found["roofline"]), 0.25),
    ]
    lines = [[what, f"{error:.2%}", f"{limit:.0%}", error < limit] for what, error, limit in checks]
    finish(["error", "measured", "under"], lines)


def cost_of(model: str) -> tuple[int, float, float]:
    """Return the model's parameter count, the seconds of one estimate and the worker's peak GB."""
    from photofinish import registry
    from photofinish.estimation.weightless_model import WeightlessModel

    registry.load_plugins()
    request = Request(models=(model,), scenario="training", seq_len=(1024,))
    hardware = gpus.on_gpu(gpus.DATA_SHEETS[gpus.DEFAULT].capability, None)
    start = time.perf_counter()
    with cache.scratch() as folder:
        subject = WeightlessModel(model, request, folder, weightless=True)
        trace = subject.trace(0, Case(recipe=Recipe(), batch_size=4, hardware=hardware))
    peak_of(trace.blocks, hardware)
    seconds = time.perf_counter() - start
    return trace.parameters, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MB


def cost(server: ForkServer) -> None:
    (count, seconds, _), (_, _, peak_gb) = (
        server.call(Call("benchmarks.estimates:cost_of", (model,)))
        for model in ("llama3-1b", "llama2-7b")
    )
    lines = [
        ["llama3-1b, parameters", f"{count:,}", count == 1_235_814_400],
        ["llama3-1b, seconds (under 5)", figure(seconds), seconds < 5],
        ["llama2-7b, GB of RAM (under 2)", figure(peak_gb), peak_gb < 2],
    ]
    finish(["an estimate of", "measured"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["predict", "measure", "cost"])
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--out", type=Path, default="results", help="a folder for measurements")
    args = parser.parse_args()
    committed = Path(f"results/estimates-{args.gpu}.json")
    with start_server() as server:
        if args.step == "cost":
            cost(server)
        elif args.step == "predict":
            estimates(server, Destination(gpu=args.gpu), committed)
        else:
            predicted = read_results(committed).rows
            timing = Destination(time_operators=True)
            timed = estimates(server, timing, args.out / "estimates-by-operators.json")
            errors(
                predicted,
                timed,
                measurements(server, predicted, args.out / "estimates-measured.json"),
            )


if __name__ == "__main__":
    main()
