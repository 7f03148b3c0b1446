"""Count how often photofinish reports a false difference in speed, or misses a real one.

quiet: A variant meets itself in a final. At most 8 finals in 100 may name a winner.
bursts: The same test runs beside a process that takes a core now and then.
planted: One side is made 5% slower. At least 90 finals in 100 must find that.
rows: A variant is measured against itself. At most 8 intervals in 100 may exclude 1.
capacity: One setting's capacity is found twice. At most 8 pairs of intervals in 100 may be apart.
"""

import contextlib
import multiprocessing
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.faults.subjects import SUBJECTS
from benchmarks.harness import device_parser, finish, measured, planned
from photofinish.cli.parser import parser as command_line
from photofinish.cli.parser import request_of
from photofinish.measure.builds import Builds
from photofinish.measure.finals import run_final
from photofinish.measure.jobs import Job
from photofinish.measure.options import THOROUGH, MeasureOptions
from photofinish.measure.paired_group import PairedGroup
from photofinish.measure.progress import Progress
from photofinish.measure.row_loader import RowLoader
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer
from photofinish.report.text import ratio
from photofinish.request import BASELINE, Request
from photofinish.results.writer import open_result_file
from photofinish.runs.server import start_server
from photofinish.storage import cache

CHECKS = ("quiet", "bursts", "planted", "rows")
SLOWDOWN, MAX_FALSE, MIN_FOUND = 0.05, 0.08, 0.9
BURST_S = 0.05, 1.0
ONE_SETTING = "--instances=1", "--batch-sizes=1", "--max-p99-ms=20", "--examples=64"


@contextlib.contextmanager
def open_slowed(workload: Call, share: float, artifact: Path) -> Iterator[Any]:
    """Open a workload that spins after each step, for a given share of the step's time."""
    with workload.run(artifact) as opened:
        step = opened.step

        def step_and_spin() -> None:
            start = time.perf_counter()
            step()
            opened.wait()
            spin(share * (time.perf_counter() - start))

        opened.step = step_and_spin
        yield opened


def spin(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def take_a_core_in_bursts() -> None:
    rng = random.Random(0)
    while True:
        spin(rng.uniform(*BURST_S))
        time.sleep(rng.uniform(*BURST_S))


@contextlib.contextmanager
def bursts() -> Iterator[None]:
    (process := multiprocessing.Process(target=take_a_core_in_bursts, daemon=True)).start()
    try:
        yield
    finally:
        process.kill()


def slowed(job: Job, name: str, share: float) -> Job:
    workload = Call("benchmarks.calibration:open_slowed", (job.workload, share))
    return replace(job, row=replace(job.row, id=name), workload=workload)


def finals(
    server: ForkServer, job: Job, check: str, times: int, options: MeasureOptions
) -> list[object]:
    planted, builds = check == "planted", Builds(server, options.timeout_s)
    sides = slowed(job, "first", 0), slowed(job, "second", SLOWDOWN if planted else 0)
    decided = []
    with bursts() if check == "bursts" else contextlib.nullcontext():
        for _ in range(times):
            decided.append(final := run_final(server, *sides, options, builds))
            print(check, ratio(final), final.winner, final.pair_ratios, flush=True)
    count = sum(each.winner == "first" if planted else bool(each.winner) for each in decided)
    met = count >= MIN_FOUND * times if planted else count <= MAX_FALSE * times
    middle = statistics.median(each.value for each in decided)
    pairs = statistics.mean(len(each.pair_ratios) for each in decided)
    return [check, f"{count} of {times}", f"{middle:.3f}", f"{pairs:.1f}", met]


def rows(server: ForkServer, job: Job, times: int, options: MeasureOptions) -> list[object]:
    jobs, found = [job, replace(job, row=replace(job.row, id="copy"))], []
    builds, options = Builds(server, options.timeout_s), replace(options, conditions=False)
    with cache.scratch() as folder, open_result_file(folder / "rows.json") as file:
        for _ in range(times):
            loader = RowLoader(jobs, server, options, folder, builds)
            with contextlib.closing(
                PairedGroup(loader, server, file, options, Progress())
            ) as group:
                ((_, row),) = group.rows(jobs)
            assert row.speedup, row.reason
            found.append(row.speedup)
            print("rows", ratio(row.speedup), row.speedup.round_ratios, flush=True)
    count = sum(not each.low <= 1 <= each.high for each in found)
    middle = statistics.median(each.value for each in found)
    return ["rows", f"{count} of {times}", f"{middle:.3f}", "1", count <= MAX_FALSE * times]


def capacities(server: ForkServer, model: str, device: str, times: int) -> list[object]:
    words = ["capacity", model, f"--device={device}", f"--backends={BASELINE}", *ONE_SETTING]
    request, ratios, count = request_of(command_line().parse_args(words)), [], 0
    for _ in range(times):
        first, second = (measured(server, request).rows[-1].capacity for _ in range(2))
        print("capacity", first, second, flush=True)
        count += first.high < second.low or second.high < first.low
        ratios.append(first.value / second.value)
    middle = statistics.median(ratios)
    return ["capacity", f"{count} of {times}", f"{middle:.3f}", "", count <= MAX_FALSE * times]


def main() -> None:
    parser = device_parser(__doc__)
    parser.add_argument("--checks", nargs="+", choices=[*CHECKS, "capacity"], default=CHECKS)
    parser.add_argument("--times", type=int, default=100)
    parser.add_argument("--model", default="digits")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--subject", choices=SUBJECTS, help="use this small run's last variant")
    parser.add_argument("--thorough", action="store_true")
    args = parser.parse_args()
    options = THOROUGH if args.thorough else MeasureOptions()
    request = Request(
        models=(args.model,),
        backends=(BASELINE,),
        batch_sizes=(args.batch_size,),
        devices=(args.device,),
    )

    def line(check: str, job: Job) -> list[object]:
        if check == "capacity":
            return capacities(server, args.model, args.device, args.times)
        if check == "rows":
            return rows(server, job, args.times, options)
        return finals(server, job, check, args.times, options)

    with start_server() as server, cache.scratch() as folder:
        if args.subject:
            words = map(str, SUBJECTS[args.subject](folder))
            request = request_of(command_line().parse_args(words))
        with planned(server, request) as jobs:
            lines = [line(check, jobs[-1]) for check in args.checks]
    finish(["check", "called different", "median ratio", "pairs"], lines)


if __name__ == "__main__":
    main()
