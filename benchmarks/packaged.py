"""Export a compiled ResNet18, and start it in a process that has no compiler on its path.

It must answer within 3 s of importing torch, and run within 5% of its row. The row's own artifact
takes turns with the export, and both take their batch from the host.
"""

import os
import statistics
import subprocess
import sys

from benchmarks.harness import device_parser, finish, measured, planned
from photofinish.measure import rounds
from photofinish.measure.calls import runner_in
from photofinish.report.text import figure
from photofinish.request import Origin, Request
from photofinish.runs.export import export
from photofinish.runs.server import start_server
from photofinish.storage import cache

MAX_START_S, MAX_RATIO = 3, 1.05
TURNS, CALLS, TIMEOUT_S = 20, 20, 600
SCRIPT = f"""
import statistics, sys, time, torch
imported = time.perf_counter()
import predict
predictor, image = predict.Predictor(), predict.Image.effect_noise((300, 300), 50)
predictor.predict(image)
print(time.perf_counter() - imported, flush=True)
batch = {{k: v.copy() for k, v in predict.inputs_of([image] * predict.BATCH_SIZE).items()}}
for _ in sys.stdin:
    times_ms = []
    for _ in range({CALLS} + 1):
        start = time.perf_counter()
        predictor.model(batch)
        times_ms.append((time.perf_counter() - start) * 1e3)
    time.sleep(0.05)  # Its threads spin for a while.
    print(statistics.median(times_ms[1:]), flush=True)
"""


def main() -> None:
    parser = device_parser(__doc__)
    parser.add_argument("--batch-size", type=int, default=1, metavar="N")
    args = parser.parse_args()
    request = Request(
        models=("resnet18",),
        backends=("compile-fp16" if args.device == "cuda" else "compile-fp32",),
        batch_sizes=(args.batch_size,),
        devices=(args.device,),
        random_weights=True,
        include_transfers=True,
        examples=32,
    )
    with start_server() as server, cache.scratch() as folder:
        results = measured(
            server,
            request,
            out := folder / "run.json",
            finals=False,
            preflight=False,
            conditions=False,
        )
        origin, deploy = Origin(results=results, path=out), folder / "deploy"
        checked = export(results.rows[1], origin, deploy, False, server)
        assert not checked["warnings"], checked["warnings"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        bare = os.environ | {"PATH": "", "CC": "none", "CXX": "none"}
        with (
            subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=deploy, env=bare, **pipes) as own,
            planned(server, request) as jobs,
        ):
            start_s, row_ms, export_ms = float(own.stdout.readline()), [], []
            with rounds.load(server, jobs[1], server.call(jobs[1].build), TIMEOUT_S) as worker:
                rounds.warm(worker)
                for _ in range(TURNS):
                    with worker.awake():
                        row_ms.append(statistics.median(runner_in(worker).timing(1, CALLS)))
                    print(file=own.stdin, flush=True)
                    export_ms.append(float(own.stdout.readline()))
    ratio = statistics.median(a / b for a, b in zip(export_ms, row_ms, strict=True))
    times = f"{figure(statistics.median(export_ms))} ms against {figure(statistics.median(row_ms))}"
    whole = f"{figure(start_s)} s; {figure(checked['first_answer_s'])} s from the process's start"
    lines = [
        ["first answer after `import torch`", whole, start_s <= MAX_START_S],
        ["the export against its row", f"{times}, {ratio:.3f}", ratio <= MAX_RATIO],
    ]
    finish([f"ResNet18, {args.device}, batch {args.batch_size}", "measured"], lines)


if __name__ == "__main__":
    main()
