"""Compare photofinish's default GPU rows with the hand-tuned script `plain_gpu.py`.

Our best row may be at most 5% slower than the script's best. Our baseline may be no slower than
the script's slowest round, over three fresh processes, since eager rows are noisy.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.harness import finish, measured
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer
from photofinish.report.sections import RowGroup, sections
from photofinish.report.text import figure
from photofinish.request import Request
from photofinish.runs.server import start_server

HEADERS = [
    "model, batch",
    "baseline ms",
    "plain eager ms (rounds)",
    "best row",
    "ms",
    "plain best ms",
    "ours ÷ plain",
    "speed-up",
]


def compare(server: ForkServer, group: RowGroup) -> list[object]:
    baseline, best = group.rows[0], group.leaders[0]
    assert baseline.latency_ms and best.latency_ms and best.speedup

    def plain(way: str) -> list[float]:
        return server.call(Call("benchmarks.plain_gpu:measure", (best.model, best.batch_size, way)))

    eager = [median for _ in range(3) for median in plain("eager")]
    plain_best = min(statistics.median(plain(way)) for way in ("graph", "compile"))
    ratio = best.latency_ms.median / plain_best
    line = [
        f"{best.model}, {best.batch_size}",
        figure(baseline.latency_ms.median),
        f"{figure(statistics.median(eager))} ({figure(min(eager))}–{figure(max(eager))})",
        best.backend,
        figure(best.latency_ms.median),
        figure(plain_best),
        f"{ratio:.3f}",
        f"{figure(best.speedup.value)}×",
        ratio <= 1.05 and baseline.latency_ms.median <= max(eager),
    ]
    print(*line, sep=" | ", flush=True)
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "mobilenet"])
    parser.add_argument("--out", type=Path, help="keep photofinish's rows in this file")
    args = parser.parse_args()
    request = Request(
        models=tuple(args.models), batch_sizes=(1, 64), devices=("cuda",), random_weights=True
    )
    with start_server() as server:
        found = sections(measured(server, request, args.out))
        lines = [compare(server, group) for section in found for group in section.groups]
    finish(HEADERS, lines)


if __name__ == "__main__":
    main()
