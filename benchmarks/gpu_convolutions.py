"""Hold `compile-fp16` against the best plain script for each model, with random weights.

For a ResNet that is `fused_resnet.py`, with or without its own stem, and for any other model it is
torch.compile as it comes. Our row may be at most 3% slower.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.harness import finish, fixed_shape, measured
from photofinish.processes.remote import Call
from photofinish.report.text import figure
from photofinish.request import Request
from photofinish.runs.server import start_server

BATCH_SIZES = {"resnet18": (1, 64), "resnet50": (1, 64), "mobilenet": (1, 64)}
BATCH_SIZES |= {"bert": (64,), "vit": (64,)}
MAX_RATIO = 1.03


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=BATCH_SIZES)
    parser.add_argument("--out", type=Path, help="keep photofinish's rows in this file")
    args, lines = parser.parse_args(), []
    requests = [
        Request(
            models=(model,),
            input_shape=fixed_shape(model),
            backends=("compile-fp16",),
            batch_sizes=BATCH_SIZES[model],
            devices=("cuda",),
            random_weights=True,
            examples=64,
        )
        for model in args.models
    ]
    with start_server() as server:
        rows = measured(
            server, requests, args.out, finals=False, preflight=False, conditions=False
        ).rows
        for row in (each for each in rows if not each.is_baseline):
            assert row.latency_ms and row.status == "ok", row.reason
            scripts_ms = {
                way: statistics.median(
                    server.call(
                        Call("benchmarks.plain_gpu:measure", (row.model, row.batch_size, way))
                    )
                )
                for way in (("fused", "stem") if row.model.startswith("resnet") else ("compile",))
            }
            ratio = row.latency_ms.median / min(scripts_ms.values())
            scripts = ", ".join(f"{way} {figure(ms)}" for way, ms in scripts_ms.items())
            cells = [figure(row.latency_ms.median), scripts, f"{ratio:.3f}"]
            lines.append([f"{row.model}, {row.batch_size}", *cells, ratio <= MAX_RATIO])
            print(*lines[-1], sep=" | ", flush=True)
    finish(["model, batch", "our ms", "the scripts' ms", "ours ÷ best script"], lines)


if __name__ == "__main__":
    main()
