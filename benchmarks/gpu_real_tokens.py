"""Measure BERT-base at batch 64 on texts of their own lengths, in file order, and padded to 128.

The best 16-bit row must be 1.7 times as fast as the same variant with padding. BERT has random
weights, so every row of a trained DistilBERT must also be sound on the same texts.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from transformers import BertConfig

from benchmarks.harness import finish, measured
from photofinish.report.text import figure
from photofinish.request import TOKENS, Request
from photofinish.results.ranking import state_of
from photofinish.results.schema import Results
from photofinish.runs.server import start_server
from photofinish.storage import cache

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MIN_GAIN = 1.7


def medians_ms(results: Results) -> dict[str, float]:
    if failed := [f"{row.name}: {row.reason}" for row in results.rows if row.status != "ok"]:
        raise SystemExit("\n".join(failed))
    return {row.backend: row.latency_ms.median for row in results.rows if row.latency_ms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", help="a table of labelled reviews")
    parser.add_argument("--trained", default=MODEL, metavar="MODEL", help="a copy of DistilBERT")
    parser.add_argument("--backends", default="cudagraph-fp16,compile-fp16", metavar="A,B")
    parser.add_argument("--out", type=Path, help="keep the trained model's rows in this file")
    args = parser.parse_args()
    trained = Request(
        models=(args.trained,),
        data=args.texts,
        examples="all",
        backends=tuple(args.backends.split(",")),
        batch_sizes=(64,),
        devices=("cuda",),
    )
    lines: list[list[object]] = []
    with start_server() as server, cache.scratch() as folder:
        BertConfig(architectures=["BertForSequenceClassification"]).save_pretrained(folder)
        bert = replace(trained, models=(str(folder),), tokenizer=args.trained, random_weights=True)
        real_ms = medians_ms(measured(server, bert, finals=False))
        padded_ms = medians_ms(measured(server, replace(bert, input_shape=(TOKENS,)), finals=False))
        best = min((name for name in real_ms if name.endswith("16")), key=real_ms.__getitem__)
        for name, ms in real_ms.items():
            gain = padded_ms[name] / ms
            text = f"{figure(ms)} ms against {figure(padded_ms[name])} padded, {gain:.2f}×"
            lines.append(["BERT-base", name, text, name != best or gain >= MIN_GAIN])
        results = measured(server, trained, args.out, finals=False)
    for row in results.rows:
        state = state_of(row, results.limits)
        text = row.reason or f"F1 {row.quality and row.quality.f1}, {state}"
        lines.append(["DistilBERT", row.backend, text, state == "sound"])
    finish(["model", "variant", "measured"], lines)


if __name__ == "__main__":
    main()
