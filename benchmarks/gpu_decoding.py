"""Hold a model of Llama 2 7B's shape against the GPU's ceilings, and its variants against BF16."""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import finish, measured
from photofinish.request import Request
from photofinish.results.schema import Row
from photofinish.runs.server import start_server

DECODE = Request(
    models=("llama2-7b",),
    backends=("compile-bf16", "compile-int8", "compile-fp8", "compile-int4"),
    baseline="eager-bf16",
    batch_sizes=(1, 64),
    new_tokens=(32,),
    devices=("cuda",),
    random_weights=True,
)
PREFILL = replace(DECODE, batch_sizes=(1,), prompt_tokens=(2048,), new_tokens=None, phase="prefill")
MIN_SHARE_OF_BF16 = 1 / 1.15


def decode_checks(rows: list[Row]) -> list[tuple[str, float, float]]:
    by_name = {(row.backend.removeprefix("compile-"), row.batch_size): row for row in rows}

    def gain(name: str, over: str, size: int) -> float:
        return by_name[name, size].decode_tokens_per_s / by_name[over, size].decode_tokens_per_s

    return [
        ("BF16's share of the bandwidth ceiling", by_name["bf16", 1].ceilings.decode_share, 0.82),
        ("BF16 ÷ `generate`", by_name["bf16", 1].decode_speedup.value, 6),
        *((f"{name} ÷ BF16", gain(name, "bf16", 1), 1.4) for name in ("int8", "fp8")),
        ("int4 ÷ int8", gain("int4", "int8", 1), 1.2),
        *(
            (f"{e} ÷ BF16 at batch 64", gain(e, "bf16", 64), MIN_SHARE_OF_BF16)
            for e in ("int8", "int4")
        ),
    ]


def prefill_checks(rows: list[Row]) -> list[tuple[str, float, float]]:
    _, bf16, *narrow = rows
    return [
        ("BF16's share of the compute ceiling in prefill", bf16.ceilings.prefill_share, 0.55),
        *(
            (f"{e.name} ÷ BF16 in prefill", bf16.ttft_ms / e.ttft_ms, MIN_SHARE_OF_BF16)
            for e in narrow
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the result files")
    parser.add_argument("--rounds", type=int, default=8)
    args, lines = parser.parse_args(), []
    with start_server() as server:
        for name, request, checks in (
            ("llama", DECODE, decode_checks),
            ("prefill", PREFILL, prefill_checks),
        ):
            out = args.out / f"generation-gpu-{name}.json"
            rows = measured(server, request, out, False, args.rounds).rows
            lines += [
                [
                    f"{row.name} at batch {row.batch_size}",
                    f"{row.status}: {row.reason}",
                    "ok",
                    False,
                ]
                for row in rows
                if row.status != "ok"
            ]
            if all(row.latency_ms for row in rows):
                lines += [
                    [what, f"{value:.3g}", f"{least:.3g}", value >= least]
                    for what, value, least in checks(rows)
                ]
    finish(["check", "measured", "at least"], lines)


if __name__ == "__main__":
    main()
