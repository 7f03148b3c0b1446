"""Hold DistilBERT's INT8 export against a plain script, on texts of their own lengths at batch 1.

The script exports with a free length and quantizes with ONNX Runtime's defaults. Both answer every
text, tokenizing included. The row's median and p99 must also be near those of its export.
"""

import argparse
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
from onnxruntime import quantization
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.harness import finish
from photofinish.datasets.tables import read_table
from photofinish.report.text import figure
from photofinish.results.schema import read_results
from photofinish.system.machine import usable_cores

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS_IN_A_TURN, MAX_DIFFERENCE = 50, 0.15
NAMES = ["input_ids", "attention_mask"]


def plain_script(folder: Path) -> Callable[[str], object]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    module = AutoModelForSequenceClassification.from_pretrained(MODEL)
    example = tokenizer(["Fine.", "It goes on and on."], padding=True, return_tensors="pt")
    torch.onnx.export(
        module,
        tuple(example[name] for name in NAMES),
        str(fp32 := folder / "fp32.onnx"),
        input_names=NAMES,
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in NAMES},
        dynamo=False,
    )
    quantization.quantize_dynamic(fp32, int8 := folder / "int8.onnx")
    options = ort.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = ort.InferenceSession(int8, options, providers=["CPUExecutionProvider"])

    def answer(text: str) -> object:
        tokens = tokenizer([text], return_tensors="np")
        return session.run(None, {name: tokens[name] for name in NAMES})

    return answer


def in_turns(sides: list[Callable[[str], object]], texts: list[str]) -> list[list[float]]:
    times_ms: list[list[float]] = [[] for _ in sides]
    order = list(zip(sides, times_ms, strict=True))
    for start in range(0, len(texts), TEXTS_IN_A_TURN):
        for answer, own in order:
            # The other side's threads spin for a while after its turn.
            time.sleep(0.2)
            answer(texts[0])
            for text in texts[start : start + TEXTS_IN_A_TURN]:
                before = time.perf_counter()
                answer(text)
                own.append((time.perf_counter() - before) * 1e3)
        order.reverse()
    return times_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="a table of labelled reviews")
    data = parser.parse_args().texts
    with tempfile.TemporaryDirectory() as name:
        folder, program = Path(name), [sys.executable, "-m", "photofinish"]
        out, export = folder / "run.json", folder / "deploy"
        options = ["--data", data, "--backends", "onnx-int8", "--batch-sizes", "1", "--out", out]
        # A slow machine would otherwise make too few calls for a p99.
        options += ["--examples", "all", "--iterations", "1000"]
        subprocess.run([*program, "run", MODEL, "--device", "cpu", *options], check=True)
        subprocess.run([*program, "pick", out, "--export", export], check=True)
        row = read_results(out).rows[-1].latency_ms
        assert row and row.p99
        sides = [runpy.run_path(str(export / "predict.py"))["Predictor"](), plain_script(folder)]
        ours, theirs = in_turns(sides, list(read_table(data, "", "text", folder).items))
    lines: list[list[object]] = []
    for title, percent, row_ms in (("median", 50, row.median), ("p99", 99, row.p99)):
        export_ms, plain_ms = (float(np.percentile(each, percent)) for each in (ours, theirs))
        against, near = f"{figure(export_ms)} ms against", abs(row_ms / export_ms - 1)
        lines += [
            [
                f"the export's {title} is at most the script's",
                f"{against} {figure(plain_ms)}",
                export_ms <= plain_ms,
            ],
            [
                f"the row's {title} is near the export's",
                f"{against} {figure(row_ms)}",
                near <= MAX_DIFFERENCE,
            ],
        ]
    finish(["claim", "measured"], lines)


if __name__ == "__main__":
    main()
