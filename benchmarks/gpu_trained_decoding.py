"""Score every GPU variant of SmolLM2-135M, and hold the winner's export against its row."""

import argparse
from pathlib import Path

from benchmarks.exported_generation import export_against_row
from benchmarks.harness import finish, measured, planned
from photofinish.request import Origin, Request
from photofinish.results import ranking
from photofinish.results.schema import KL
from photofinish.runs.server import start_server

COMPILED = ("compile-bf16", "compile-int8", "compile-fp8", "compile-int4")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file to score")
    parser.add_argument("out", type=Path, help="the result file")
    args = parser.parse_args()
    request = Request(
        models=("HuggingFaceTB/SmolLM2-135M-Instruct",),
        data=args.text,
        backends=("cudagraph-bf16", *COMPILED, "onnx-fp16", "onnx-int*"),
        batch_sizes=(1,),
        new_tokens=(64,),
        devices=("cuda",),
    )
    with start_server() as server, planned(server, request) as jobs:
        results, lines = measured(server, request, args.out, finals=False, rounds=8), []
        for row in results.rows:
            ran = row.status == "ok"
            scores = ran and f"{row.quality.perplexity:.2f}, KL {row.quality.scores[KL].value:.4f}"
            lines.append([f"perplexity of {row.name}", scores or row.reason, ran])
            print(*lines[-1], sep=" | ", flush=True)
        best = ranking.leaders(results.rows, [], results.limits)[0]
        job = next(each for each in jobs if each.row.id == best.id)
        lines += export_against_row(server, best, job, Origin(results=results, path=args.out))
    finish(["SmolLM2-135M", "measured"], lines)


if __name__ == "__main__":
    main()
