"""Measure the steps of a file of estimates on their GPU, and print the errors of their times.

The learned time's median error must be under 10% and its worst under 30%, and five of six intervals
must hold the measured time. No architecture here had a part in fitting the model.
"""

import argparse
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from benchmarks.harness import finish, measured
from photofinish.report.text import figure, span
from photofinish.request import Request
from photofinish.results.schema import MB, Row, read_results
from photofinish.runs.server import start_server

MAX_MEDIAN_ERROR, MAX_ERROR, MIN_COVERED_SHARE = 0.1, 0.3, 5 / 6
SHORT = {"finals": False, "rounds": 4, "row_budget_ms": 0, "conditions": False, "preflight": False}
SHORT |= {"advice": False}


def requests_for(predicted: list[Row], device: str) -> Iterator[Request]:
    usual = Request(models=(), devices=(device,), random_weights=True, examples=8)
    for (model, scenario), group in itertools.groupby(predicted, lambda row: key(row)[:2]):
        rows = list(group)
        yield replace(
            usual,
            models=(model,),
            scenario=scenario,
            backends=tuple({row.backend: None for row in rows}),
            batch_sizes=tuple({row.batch_size: None for row in rows}),
        )


def key(row: Row) -> tuple[str, str, str, int]:
    scenario, name = (
        (row.params["of"], row.backend) if row.is_estimate else (row.scenario, row.name)
    )
    return row.model, scenario, name, row.batch_size


def compare(predicted: list[Row], rows: list[Row]) -> None:
    by_key, table, errors, covered = {key(row): row for row in rows}, [], [], 0
    for row in predicted:
        real, times = by_key[key(row)], row.estimate
        assert real.latency_ms and real.memory_mb, f"{key(row)}: {real.reason}"
        step_ms, ends = real.latency_ms.median, (times.learned_low_ms, times.learned_high_ms)
        errors.append(times.learned_ms / step_ms - 1)
        covered += ends[0] <= step_ms <= ends[1]
        peak_mb = real.memory_mb.max_allocated or real.memory_mb.process_peak
        memory = row.estimate_bytes["total"] / MB / peak_mb - 1
        by_roofline = times.roofline_ms / step_ms - 1
        shares = (f"{each:+.1%}" for each in (errors[-1], by_roofline, memory))
        table.append([*key(row), figure(step_ms), figure(times.learned_ms), span(ends), *shares])
    headers = ["model", "step", "variant", "batch", "measured ms", "learned ms", "interval"]
    headers += ["error", "error by roofline", "error in memory"]
    print(tabulate(table, headers, "pipe", disable_numparse=True), end="\n\n")
    median, worst = statistics.median(map(abs, errors)), max(map(abs, errors))
    share = covered / len(errors)
    lines = [
        ["median error", f"{median:.1%}", median < MAX_MEDIAN_ERROR],
        ["worst error", f"{worst:.1%}", worst < MAX_ERROR],
        ["within the interval", f"{covered} of {len(errors)}", share >= MIN_COVERED_SHARE],
    ]
    finish(["the learned time", "measured"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("estimates", type=Path, help="a result file of `photofinish estimate`")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, help="keep the measured rows in this file")
    args = parser.parse_args()
    predicted = read_results(args.estimates).rows
    with start_server() as server:
        results = measured(server, list(requests_for(predicted, args.device)), args.out, **SHORT)
    compare(predicted, results.rows)


if __name__ == "__main__":
    main()
