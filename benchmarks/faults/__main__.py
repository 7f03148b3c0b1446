"""Cause faults in real runs, with no network and 4 GB of memory for each process.

After each fault, the finished rows must be in a valid file and no process may be left. `--resume`
must then measure only the other rows, and leave no temporary file. This script needs `unshare`
with user namespaces.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.faults import cases
from benchmarks.faults.model import FAULTS
from benchmarks.faults.sandbox import Sandbox
from benchmarks.harness import finish

LIMITS = ("batch size", "input size", "image pixels", "rows in a plan", "result file")
# Each signal has an earliest time, since Ctrl-C gives a traceback until Python reaches `main`.
STOPS = ("Ctrl-C", signal.SIGINT, 0.1), ("kill -9", signal.SIGKILL, 0.0)
Case = tuple[str, Callable[[Sandbox], str]]


def single_cases() -> Iterator[Case]:
    for fault in FAULTS:
        yield f"a worker {fault}", partial(cases.faulty_worker, fault=fault)
    yield "the output's disk fills", lambda sandbox: cases.full_disk(sandbox, sandbox.out.parent)
    yield "the cache's disk fills", lambda sandbox: cases.full_disk(sandbox, sandbox.cache)
    yield "a read-only output folder", cases.read_only
    yield "truncated cache entries", cases.truncated_cache
    yield "two runs share a cache", cases.shared_cache
    yield "two runs share a file", cases.shared_file
    yield "a download with no network", cases.no_network
    for what in ("weights", "data", "cpu"):
        yield f"resuming with other {what}", partial(cases.mixing, what=what)
    for limit in LIMITS:
        yield f"past the limit: {limit}", partial(cases.past_limit, limit=limit)


def stops(moments: int, run_s: float) -> Iterator[Case]:
    rng = random.Random(0)
    for name, number, earliest_s in STOPS:
        for _ in range(moments):
            after_s = rng.uniform(earliest_s, run_s)
            yield name, partial(cases.stopped, number=number, after_s=after_s)


def in_a_sandbox(case: Callable[[Sandbox], Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return case(Sandbox(Path(folder)))


def outcome(name: str, case: Callable[[Sandbox], str]) -> tuple[str, str, bool]:
    try:
        found = name, in_a_sandbox(case), True
    except AssertionError as error:
        found = name, " ".join(str(error).split()), False
    print(*found[:2], sep=": ", file=sys.stderr, flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moments", type=int, default=50, help="how often to send each signal")
    parser.add_argument("--only", default="", help="run only the cases whose name contains this")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:
        unshare = ["unshare", "--map-root-user", "--mount", "--net"]
        os.execvp("unshare", [*unshare, *sys.orig_argv, "--inside"])
    # A shell ignores Ctrl-C in what it runs in the background, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    found = defaultdict(list)
    with ThreadPoolExecutor(args.jobs) as pool:
        run_s = args.moments and min(pool.map(in_a_sandbox, [cases.whole_run_s] * args.jobs))
        chosen = (c for c in (*single_cases(), *stops(args.moments, run_s)) if args.only in c[0])
        for name, text, passed in pool.map(lambda case: outcome(*case), chosen):
            found[name].append((text, passed))
    lines = []
    for name, outcomes in found.items():
        counts = sorted(Counter(text for text, _ in outcomes).items())
        texts = [f"{text} ({count}×)" if len(outcomes) > 1 else text for text, count in counts]
        lines.append([name, "; ".join(texts), all(passed for _, passed in outcomes)])
    finish(["fault", "outcome"], lines)


if __name__ == "__main__":
    main()
