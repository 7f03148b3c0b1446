"""A model of Llama 2 7B's shape at batch 1, against the GPU's ceilings and against `generate`."""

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
    (_, wide, *narrow), (_, prefill) = (
        measured(server, request, out / f"generation-gpu-{name}.json", False, rounds).rows
        for name, request in (("llama", DECODE), ("prefill", PREFILL))
    )
    found = [
        ("decode, share of the bandwidth ceiling", wide, lambda r: r.ceilings.decode_share, 0.7),
        ("decode, times `generate`", wide, lambda r: r.decode_speedup.value, 6),
        *(
            ("decode, times 16 bits", row, lambda r: wide.token_ms.median / r.token_ms.median, 1.4)
            for row in narrow
        ),
        (
            "prefill, share of the compute ceiling",
            prefill,
            lambda r: r.ceilings.prefill_share,
            0.55,
        ),
    ]
    return [
        [what, row.backend, f"{figure(row):.3g}", least, figure(row) >= least]
        if row.status == "ok"
        else [what, row.backend, row.status, least, False]
        for what, row, figure, least in found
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
