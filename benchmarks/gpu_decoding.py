"""Compare a model of Llama 2 7B's shape, at batch 1, with the GPU's ceilings and `generate`."""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import finish, measured
from photofinish.processes.worker import ForkServer
from photofinish.request import Request
from photofinish.runs.server import start_server

DECODE = Request(
    models=("llama2-7b",),
    backends=("compile-bf16", "compile-int8", "compile-fp8"),
    baseline="eager-bf16",
    batch_sizes=(1,),
    devices=("cuda",),
    random_weights=True,
)
PREFILL = replace(DECODE, backends=("compile-bf16",), prompt_tokens=(2048,), phase="prefill")


def checks(server: ForkServer, out: Path, rounds: int) -> list[list[object]]:
    (_, bf16, *quantized), (_, prefill) = (
        measured(server, request, out / f"generation-gpu-{name}.json", False, rounds).rows
        for name, request in (("llama", DECODE), ("prefill", PREFILL))
    )
    found = [
        ("decode, share of the bandwidth ceiling", bf16, lambda r: r.ceilings.decode_share, 0.7),
        ("decode, times `generate`", bf16, lambda r: r.decode_speedup.value, 6),
        *(
            ("decode, times 16 bits", row, lambda r: bf16.token_ms.median / r.token_ms.median, 1.4)
            for row in quantized
        ),
        (
            "prefill, share of the compute ceiling",
            prefill,
            lambda r: r.ceilings.prefill_share,
            0.55,
        ),
    ]
    return [
        [what, row.backend, f"{figure(row):.3g}", target, figure(row) >= target]
        if row.status == "ok"
        else [what, row.backend, row.status, target, False]
        for what, row, figure, target in found
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the result files")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    with start_server() as server:
        lines = checks(server, args.out, args.rounds)
    finish(["check", "variant", "measured", "at least"], lines)


if __name__ == "__main__":
    main()
