"""Compare our copy-out kernel with a plain copy and with PyTorch's fused kernel, on a GPU."""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import finish
from photofinish.measure.options import MeasureOptions
from photofinish.report.sections import RowGroup, sections
from photofinish.report.text import figure, percent
from photofinish.request import MADE_UP, Request
from photofinish.results.writer import open_result_file
from photofinish.runs.run import run
from photofinish.runs.server import start_server

DEFAULT_SWEEP = Request(
    models=(MADE_UP,), scenario="copyout", devices=("cuda",), backends=("fused", "triton")
)
# These cover the default sweep, many small parameters, and every method on two layouts.
REQUESTS = [
    DEFAULT_SWEEP,
    replace(
        DEFAULT_SWEEP, parameters=(150,), totals_gb=(0.2,), world_sizes=(8,), dtypes=("mixed",)
    ),
    replace(DEFAULT_SWEEP, backends=None, parameters=(9, 150), world_sizes=(8,), dtypes=("mixed",)),
]
MEASURE_OPTIONS = MeasureOptions(min_rounds=6, row_budget_ms=0, final_pairs=0, conditions=False)
MIN_SHARE_OF_COPY, MIN_JUDGED_BYTES = 0.9, 0.199e9


def line(group: RowGroup) -> list[object]:
    rows = {row.backend: row for row in group.rows}
    ours, fused = rows["triton"], rows["fused"]
    assert ours.status == fused.status == "ok", ours.reason or fused.reason
    fast = ours.bytes < MIN_JUDGED_BYTES or ours.share_of_copy >= MIN_SHARE_OF_COPY
    return [
        ours.group_label,
        figure(rows["plain-copy"].gb_per_s),
        percent(fused.speedup, 1),
        percent(ours.speedup, 1),
        fast and ours.speedup.high >= fused.speedup.low,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the result file")
    with (
        start_server() as server,
        open_result_file(parser.parse_args().out, overwrite=True) as file,
    ):
        for request in REQUESTS:
            list(run(request, MEASURE_OPTIONS, server, file))
    (section,) = sections(file.results)
    finish(["layout", "plain copy, GB/s", "fused", "ours"], list(map(line, section.groups)))


if __name__ == "__main__":
    main()
