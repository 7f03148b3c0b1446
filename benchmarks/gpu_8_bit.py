"""Measure the speed of BERT-base and ViT-B in 8 bits, at batch 64 and with random weights.

The best 8-bit row must be 1.25 times as fast as the best 16-bit row. The best 16-bit row may be at
most 5% slower than `plain_gpu.py`.
"""

import argparse
import functools
import statistics
from pathlib import Path

from benchmarks.harness import finish, fixed_shape, measured
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer
from photofinish.report.sections import RowGroup, sections
from photofinish.report.text import figure
from photofinish.request import Request
from photofinish.results.schema import Row
from photofinish.runs.server import start_server

BATCH_SIZE = 64
HEADERS = ["model", "best 16-bit", "plain ms", "ours ÷ plain", "best 8-bit", "8-bit gain"]


@functools.cache
def ceiling_tflops(server: ForkServer, precision: str) -> float:
    """Measure the GPU's peak. INT8 takes FP8's equal rating, since PyTorch's INT8 is far slower."""
    return server.call(Call("benchmarks.ceilings:peak_tflops", (precision.replace("int", "fp"),)))


def compare(server: ForkServer, group: RowGroup) -> list[object]:
    model = group.rows[0].model
    flops = BATCH_SIZE * server.call(Call("benchmarks.ceilings:flops_per_example", (model,)))

    def ms(row: Row) -> float:
        assert row.latency_ms
        return row.latency_ms.median

    def best(bits: str) -> tuple[float, str]:
        rows = (r for r in group.rows if r.status == "ok" and r.ran["precision"].endswith(bits))
        row = min(rows, key=ms)
        tflops, ceiling = flops / ms(row) / 1e9, ceiling_tflops(server, row.ran["precision"])
        share = f"{tflops:.0f} of {ceiling:.0f} TFLOP/s, {tflops / ceiling:.0%}"
        return ms(row), f"{row.backend}, {figure(ms(row))} ms ({share})"

    (wide_ms, wide), (narrow_ms, narrow) = best("16"), best("8")
    rounds = server.call(Call("benchmarks.plain_gpu:measure", (model, BATCH_SIZE, "compile")))
    against_plain, gain = wide_ms / (plain_ms := statistics.median(rounds)), wide_ms / narrow_ms
    line = [model, wide, figure(plain_ms), f"{against_plain:.3f}", narrow, f"{gain:.3f}×"]
    print(*line, sep=" | ", flush=True)
    return [*line, against_plain <= 1.05 and gain >= 1.25]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", default="compile-*16,compile-*8", metavar="A,B")
    parser.add_argument("--out", type=Path, help="keep photofinish's rows in this file")
    args = parser.parse_args()
    requests = [
        Request(
            models=(model,),
            input_shape=fixed_shape(model),
            backends=tuple(args.backends.split(",")),
            batch_sizes=(BATCH_SIZE,),
            devices=("cuda",),
            random_weights=True,
        )
        for model in ("bert", "vit")
    ]
    with start_server() as server:
        found = sections(measured(server, requests, args.out, finals=False))
        lines = [compare(server, *section.groups) for section in found]
    finish(HEADERS, lines)


if __name__ == "__main__":
    main()
