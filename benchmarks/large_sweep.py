"""Time the listing, saving and reporting of a sweep with 10,000 rows.

The rows are copies of real rows of the fastest model, for which saving costs the largest share.
"""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import finish, measured
from photofinish.report.text import figure
from photofinish.request import Request
from photofinish.results.schema import MB, Final, Results
from photofinish.results.writer import open_result_file
from photofinish.runs.dry_run import names
from photofinish.runs.server import start_server
from photofinish.storage import cache

BACKENDS = ("eager-fp32", "torchscript-fp32", "dynamic-int8", "onnx-fp32", "onnx-int8")
MODELS, SIZES = 100, range(1, 21)
ROWS = MODELS * len(SIZES) * len(BACKENDS)


def command_s(*words: object) -> tuple[float, str]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "photofinish", *map(str, words)]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - start, printed


def listing_s(path: Path) -> float:
    entry = f"[[run]]\nbackends = {list(BACKENDS)}\nbatch-sizes = {list(SIZES)}\nmodels = "
    path.write_text("".join(f"{entry}['net.py:m{model}']\n" for model in range(MODELS)))
    seconds, printed = command_s("run", "--config", path, "--dry-run")
    assert len(printed.splitlines()) == ROWS + 1
    return seconds


def saving_s(path: Path, group: Results) -> float:
    """Save rows as a run does: each group adds a final, and then its baseline's diagnosis."""
    start = time.perf_counter()
    with open_result_file(path) as file:
        file.set_machine(group.machines["m1"])
        for model, size in ((f"m{model}", size) for model in range(MODELS) for size in SIZES):
            fields = {"model": model, "batch_size": size, "baseline_id": f"{model}-{size}-0"}
            rows = [
                replace(r, id=f"{model}-{size}-{n}", **fields) for n, r in enumerate(group.rows)
            ]
            for row in (replace(rows[0], diagnosis=None), *rows[1:], rows[0]):
                file.add_row(row)
            pair = {"first": rows[1].id, "second": rows[2].id, "pair_ratios": [1.0] * 5}
            file.add_final(Final(value=1, low=0.9, high=1.1, winner=None, **pair))
    return time.perf_counter() - start


def main() -> None:
    request = Request(models=("digits",), backends=BACKENDS, batch_sizes=(1,), devices=("cpu",))
    with start_server() as server, cache.scratch() as folder:
        names(server)
        measured(server, request, finals=False)
        start = time.perf_counter()
        group = measured(server, replace(request, batch_sizes=(1, 2)), finals=False)
        run_s = (time.perf_counter() - start) / len(group.rows) * ROWS
        group = replace(group, rows=group.rows[: len(BACKENDS)])
        listed_s = listing_s(folder / "sweep.toml")
        saved_s = saving_s(path := folder / "rows.json", group)
        share = f"{figure(saved_s)} s of {figure(run_s)}, or {saved_s / run_s:.2%}"
        lines = [
            ["listing (under 2 s)", f"{figure(listed_s)} s", listed_s < 2],
            [
                f"saving {figure(path.stat().st_size / MB)} MB (under 2%)",
                share,
                saved_s < run_s / 50,
            ],
        ]
        for kind in ("markdown", "csv", "html"):
            seconds, _ = command_s("report", path, "--format", kind, "--out", folder / "report")
            lines.append([f"{kind} report (under 10 s)", f"{figure(seconds)} s", seconds < 10])
    finish([f"{ROWS:,} rows", "measured"], lines)


if __name__ == "__main__":
    main()
