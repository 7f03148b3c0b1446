"""Take each task from a Hub id and its data to a checked export, with the two commands of a user.

The baseline must give the score that the field's own libraries give, a ruined backend must be
unsound, the winner must be 1.5 times as fast, and its export must give the winner's score.
"""

import argparse
import json
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import finish
from photofinish.datasets.data_spec import spec_of
from photofinish.report.text import figure, ratio
from photofinish.request import Request
from photofinish.results import ranking
from photofinish.results.schema import Row, read_results
from photofinish.tasks._table import tasks
from photofinish.tasks._task import Reading

TOLERANCE, MIN_SPEEDUP = 0.005, 1.5
PREDICT = """
import pickle, sys
sys.modules["photofinish"] = None
import predict
answers = predict.Predictor().predict(pickle.load(sys.stdin.buffer))
open(sys.argv[1], "wb").write(pickle.dumps(answers))
"""


@dataclass(frozen=True)
class Case:
    """`reference` is by seqeval, torchmetrics, trec_eval, pycocotools or jiwer, at batch 1."""

    model: str
    data: str
    reference: float
    backends: str = "onnx-int8"
    options: tuple[str, ...] = ()


CASES = {
    "tagging": Case("dslim/bert-base-NER", "entities.conll", 0.7736),
    "questions": Case("distilbert/distilbert-base-cased-distilled-squad", "questions.json", 0.8126),
    "retrieval": Case("sentence-transformers/all-MiniLM-L6-v2", "retrieval", 0.9452),
    "reranking": Case("cross-encoder/ms-marco-MiniLM-L6-v2", "pairs.csv", 0.9875),
    "detection": Case(
        "facebook/detr-resnet-50", "boxes", 0.4352, "onnx-fp32", ("--image-size", "480")
    ),
    "ctc": Case("facebook/wav2vec2-base-960h", "speech", 0.0769),
    "whisper": Case("openai/whisper-tiny", "speech", 0.0606, "dynamic-int8"),
}


def photofinish(folder: Path, *arguments: object) -> None:
    """Run a command with the ruined backend installed."""
    (info := folder / "ruined-1.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: ruined\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[photofinish.backends]\nruined = benchmarks.ruined\n")
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[1])])
    command = [sys.executable, "-m", "photofinish", *map(str, arguments)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True, stdout=sys.stderr)


def score_of_export(export: Path, row: Row, data: Path) -> float:
    """Score the answers that the export gives in a process without photofinish."""
    task = next(each for each in tasks() if each.name == row.params["pipeline"])
    pipeline = runpy.run_path(str(export / "predict.py"))["PIPELINE"]
    spec = spec_of(str(data), Request(models=()))
    read = task.read(Reading(data=spec, pipeline=pipeline, label_map={}, max_items=None))
    assert read and read.truths
    command = [sys.executable, "-c", PREDICT, answers := export.with_name("answers.pkl")]
    subprocess.run(command, cwd=export, input=pickle.dumps(read.items), check=True)
    return task.metrics[0].tally(pickle.loads(answers.read_bytes()), read.truths).value()


def lines_for(name: str, case: Case, args: argparse.Namespace, folder: Path) -> list[list[object]]:
    out, data = folder / "run.json", args.data / case.data
    options = ["--data", data, "--examples", "all", "--batch-sizes", 1, "--device", "cpu"]
    options += ["--backends", f"{args.backends or case.backends},ruined-int8", *case.options]
    options += ["--iterations", args.iterations, "--final-pairs", 0, "--out", out]
    photofinish(folder, "run", case.model, *options)
    photofinish(folder, "pick", out, "--export", export := folder / "deploy")
    results, exported = read_results(out), json.loads((export / "export.json").read_bytes())
    baseline, ruined = results.rows[0], next(r for r in results.rows if r.name == "ruined-int8")
    winner = next(row for row in results.rows if row.id == exported["row"]["id"])
    first, best = (row.quality and row.quality.deciding for row in (baseline, winner))
    assert first and best and winner.speedup and winner.latency_ms
    shipped, fault = (
        score_of_export(export, winner, data),
        ranking.why_unsound(ruined, results.limits),
    )
    speed = f"{winner.name}, {ratio(winner.speedup)}, {figure(winner.latency_ms.median)} ms"
    return [
        [
            name,
            f"{first.title} is {case.reference}",
            f"{first.value:.4f}",
            abs(first.value - case.reference) <= TOLERANCE,
        ],
        [name, "a ruined backend is unsound", str(fault)[:60], bool(fault and ruined.quality)],
        [name, f"the winner has {MIN_SPEEDUP}×", speed, winner.speedup.value >= MIN_SPEEDUP],
        [
            name,
            f"its export gives {best.value:.4f}",
            f"{shipped:.4f}",
            abs(shipped - best.value) < 1e-4,
        ],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=lambda text: Path(text).resolve(), help="the folder of all sets"
    )
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--backends", metavar="A,B", help="in place of each task's own")
    parser.add_argument("--iterations", type=int, default=12, metavar="N")
    args, lines = parser.parse_args(), []
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            lines += (own := lines_for(name, CASES[name], args, Path(folder)))
            print(*own, sep="\n", file=sys.stderr)
    finish(["task", "claim", "measured"], lines)


if __name__ == "__main__":
    main()
