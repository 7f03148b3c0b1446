"""Check the clock against another, the memory meter on a known size, and a worker's start."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import device_parser, finish, fixed_shape, measured, planned
from benchmarks.known_temporary import TEMPORARY_MB
from photofinish.measure import rounds
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer
from photofinish.report.text import figure, ratio
from photofinish.request import BASELINE, Request
from photofinish.results import stats
from photofinish.runs.server import start_server

CLOCK_CASES = {
    "cpu": [("cnn", 1), ("resnet18", 1), ("bert", 1)],
    "cuda": [("resnet18", 64), ("bert", 64)],
}
CLOCK_ROUNDS = {"cpu": 40, "cuda": 10}
TOLERANCE = 0.05
TIMEOUT_S = 600


def clocks(server: ForkServer, device: str) -> Iterator[list[object]]:
    other = "CUDA events" if device == "cuda" else "torch.utils.benchmark"
    for name, size in CLOCK_CASES[device]:
        request = Request(
            models=(name,),
            backends=(BASELINE,),
            batch_sizes=(size,),
            devices=(device,),
            random_weights=True,
            input_shape=fixed_shape(name),
        )
        with planned(server, request) as (job,), server.spawn() as peer:
            peer.keep(Call("benchmarks.other_clocks:OtherClock", (name, size, device, job.threads)))
            theirs = rounds.warm(peer)
            with rounds.load(server, job, server.call(job.build), TIMEOUT_S) as worker:
                samples = rounds.take_turns([rounds.warm(worker), theirs], CLOCK_ROUNDS[device])
        found = stats.paired_speedup(*samples)
        what = f"{name} at batch {size} ({figure(found.baseline_ms or 0)} ms) ÷ {other}"
        yield [what, ratio(found), abs(found.value - 1) <= TOLERANCE]


def memory(server: ForkServer, device: str) -> Iterator[list[object]]:
    request = Request(
        models=(f"{Path(__file__).with_name('known_temporary.py')}:build",),
        backends=(BASELINE,),
        batch_sizes=(1,),
        devices=(device,),
        input_shape=(4,),
    )
    (row,) = measured(server, request).rows
    for field in ["process_peak", "max_allocated"] if device == "cuda" else ["process_peak"]:
        found = getattr(row.memory_mb, field, None) or 0
        met = abs(found / TEMPORARY_MB - 1) <= TOLERANCE
        yield [f"{field} with a temporary of {TEMPORARY_MB} MB", f"{found:.1f} MB", met]


def worker_start(server: ForkServer) -> list[object]:
    took_s = []
    for _ in range(20):
        start = time.perf_counter()
        server.call(Call("torch:get_num_threads"))
        took_s.append(time.perf_counter() - start)
    found = f"{statistics.median(took_s):.3f} s, at most {max(took_s):.3f} s"
    return ["starting, asking and ending a worker", found, max(took_s) < 0.5]


def main() -> None:
    device = device_parser(__doc__).parse_args().device
    with start_server() as server:
        lines = [*clocks(server, device), *memory(server, device), worker_start(server)]
    finish(["check", "found"], lines)


if __name__ == "__main__":
    main()
