"""Export a generation row, and time the export in turns with the row. It may be 10% slower."""

import statistics
import subprocess
import sys

import numpy as np

from photofinish.measure import rounds
from photofinish.measure.calls import runner_in
from photofinish.measure.jobs import Job
from photofinish.processes.worker import ForkServer
from photofinish.report.text import figure
from photofinish.request import Origin
from photofinish.results.schema import Row
from photofinish.runs.export import export
from photofinish.scenarios.generation.export_check import finding
from photofinish.scenarios.generation.specs import TOKENS_FILE
from photofinish.storage import cache

MAX_RATIO, TURNS, TIMEOUT_S = 1.1, 12, 600
# The export streams a text, so its time includes turning tokens into words.
SCRIPT = """
import json, sys, time, predict
predictor, prompts = predict.Predictor(), [json.loads(sys.argv[1])]
predict.END_TOKENS.clear()
for _ in sys.stdin:
    start = time.perf_counter()
    list(predictor._pieces(token for (token,) in predictor.tokens(prompts)))
    took_ms = (time.perf_counter() - start) * 1e3
    time.sleep(0.1)  # Its threads spin for a while.
    print(took_ms, flush=True)
"""


def export_against_row(
    server: ForkServer, row: Row, job: Job, origin: Origin
) -> list[list[object]]:
    (spec,) = job.build.args
    prompt = np.load(spec.prepared.folder / TOKENS_FILE)[: spec.lengths.prompt_tokens].tolist()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with cache.scratch() as folder:
        checked = export(row, origin, deploy := folder / "deploy", False, server)
        with (
            subprocess.Popen(
                [sys.executable, "-c", SCRIPT, str(prompt)], cwd=deploy, **pipes
            ) as own,
            rounds.load(server, job, server.call(job.build), TIMEOUT_S) as worker,
        ):
            rounds.warm(worker)
            pairs = []
            for _ in range(TURNS + 1):
                print(file=own.stdin, flush=True)
                export_ms = float(own.stdout.readline())
                with worker.awake():
                    pairs.append((export_ms, runner_in(worker).timing(0, 1)[0]))
    ratio = statistics.median(ours / theirs for ours, theirs in pairs[1:])
    export_ms, row_ms = np.median(pairs[1:], 0)
    times = f"{figure(export_ms)} ms against {figure(row_ms)}, {ratio:.3f}"
    return [
        [
            f"the export of {row.name}",
            finding(checked),
            checked["same_tokens"] == checked["tokens"],
        ],
        ["its time ÷ the row's", times, ratio <= MAX_RATIO],
    ]
