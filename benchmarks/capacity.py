"""Find DistilBERT's capacity under three times eager's unloaded p99, and time that search."""

import subprocess
import sys
import time

import photofinish
from benchmarks.harness import finish
from benchmarks.searching import DISTILBERT, file_parser, winner_of
from photofinish.report.text import figure, ratio
from photofinish.results.schema import read_results

MAX_SECONDS, MAX_GENERATOR_SHARE = 300, 0.5


def main() -> None:
    parser = file_parser(f"{__doc__} Further options go to `photofinish capacity`.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args, further = parser.parse_known_args()
    options = {"backends": "eager-fp32", "batch_sizes": 1, "rounds": 2, "iterations": 1024}
    (eager,) = photofinish.benchmark(DISTILBERT, args.reviews, device=args.device, **options).rows
    limit_ms = round(3 * eager.latency_ms.p99, 1)
    command = ["capacity", DISTILBERT, "--data", args.reviews, "--device", args.device, *further]
    command += ["--max-p99-ms", str(limit_ms), "--out", args.results, "--overwrite"]
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "photofinish", *command], check=True)
    seconds, best = time.monotonic() - start, winner_of(args.results)
    features = read_results(args.results).machines[best.machine].cpu_features
    least = 10 if args.device == "cuda" else 4 if any("vnni" in e for e in features) else 2
    busy = best.capacity.trial.generator_busy_share
    lines = [
        [f"gain under a p99 of {limit_ms:g} ms", ratio(best.speedup), best.speedup.value >= least],
        ["the load generator's share of the time", f"{busy:.0%}", busy < MAX_GENERATOR_SHARE],
        ["seconds", figure(seconds), seconds <= MAX_SECONDS or args.device == "cuda"],
    ]
    finish(["check", "measured"], lines)


if __name__ == "__main__":
    main()
