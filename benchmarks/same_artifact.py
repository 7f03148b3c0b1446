"""Compare each variant with a short script that runs the same artifact on the same runtime.

The variant may be at most 5% slower. The two take turns, in fresh pairs of processes.
"""

from collections.abc import Iterator

from benchmarks.harness import device_parser, finish, planned
from photofinish.errors import RowFailure
from photofinish.measure import rounds
from photofinish.measure.jobs import Job
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer
from photofinish.report.text import figure, ratio
from photofinish.request import Request
from photofinish.results import stats
from photofinish.runs.server import start_server

PYTORCH = "eager-*,torchscript-*,compile-*"
DEFAULTS = {
    "cpu": ("resnet18", 1, f"{PYTORCH},dynamic-*,onnx-*,openvino-*"),
    "cuda": ("digits-vit", 64, f"{PYTORCH},cudagraph-*"),
}
ROUNDS = {"cpu": 14, "cuda": 6}
TIMEOUT_S = 600


def compare(server: ForkServer, job: Job, pairs: int) -> Iterator[list[object]]:
    try:
        built = server.call(job.build)
    except RowFailure as failure:
        if failure.status != "unavailable":
            raise
        print(f"{job.row.backend} cannot run: {failure}")
        return
    ratios = []
    for _ in range(pairs):
        with server.spawn() as script:
            script.keep(Call("benchmarks.short_scripts:Timed", (built.artifact, *job.build.args)))
            theirs = rounds.warm(script)
            with rounds.load(server, job, built, TIMEOUT_S) as worker:
                samples = rounds.take_turns([rounds.warm(worker), theirs], ROUNDS[job.row.device])
        ratios.append((found := stats.paired_speedup(*samples)).value)
    overall = stats.decide_final("ours", "script", ratios) if pairs > 1 else found
    line = [job.row.backend, figure(found.baseline_ms or 0), ratio(overall), overall.value <= 1.05]
    print(*line, sep=" | ", flush=True)
    yield line


def main() -> None:
    parser = device_parser(__doc__)
    parser.add_argument("--model")
    parser.add_argument("--backends", metavar="A,B")
    parser.add_argument("--pairs", type=int, default=3)
    args = parser.parse_args()
    model, batch_size, backends = DEFAULTS[args.device]
    request = Request(
        models=(args.model or model,),
        backends=tuple((args.backends or backends).split(",")),
        batch_sizes=(batch_size,),
        devices=(args.device,),
    )
    with start_server() as server, planned(server, request) as jobs:
        runnable = [job for job in jobs if job.row.status == "ok"]
        lines = [line for job in runnable for line in compare(server, job, args.pairs)]
    finish(["variant", "ms", "ours ÷ script"], lines)


if __name__ == "__main__":
    main()
