"""Faults and limits, each in a real run with no network and 4 GB of memory for a process.

After each, the finished rows are in a valid file and no process is left. Then `--resume` measures
the other rows alone, and leaves no temporary file. Needs `unshare` with user namespaces.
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
from benchmarks.faults.sites import Site
from benchmarks.harness import finish

LIMITS = ("batch size", "input size", "image pixels", "rows in a plan", "result file")
# Each with its earliest moment. Ctrl-C gets a traceback until Python has reached our `main`.
STOPS = ("Ctrl-C", signal.SIGINT, 0.1), ("kill -9", signal.SIGKILL, 0.0)
Case = tuple[str, Callable[[Site], str]]


def single_cases() -> Iterator[Case]:
    for fault in FAULTS:
        yield f"a worker {fault}", partial(cases.faulty_worker, fault=fault)
    yield "the output's disk fills", lambda site: cases.full_disk(site, site.out.parent)
    yield "the cache's disk fills", lambda site: cases.full_disk(site, site.cache)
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


def at_a_site(case: Callable[[Site], Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return case(Site(Path(folder)))


def outcome(name: str, case: Callable[[Site], str]) -> tuple[str, str, bool]:
    try:
        found = name, at_a_site(case), True
    except AssertionError as error:
        found = name, " ".join(str(error).split()), False
    print(*found[:2], sep=": ", file=sys.stderr, flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moments", type=int, default=50, help="for each of the two signals")
    parser.add_argument("--only", default="", help="cases with these words")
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
        run_s = args.moments and min(pool.map(at_a_site, [cases.whole_run_s] * args.jobs))
        chosen = (c for c in (*single_cases(), *stops(args.moments, run_s)) if args.only in c[0])
        for name, text, held in pool.map(lambda case: outcome(*case), chosen):
            found[name].append((text, held))
    lines = []
    for name, outcomes in found.items():
        counts = sorted(Counter(text for text, _ in outcomes).items())
        told = "; ".join(text + f" ({count}×)" * (len(outcomes) > 1) for text, count in counts)
        lines.append([name, told, all(held for _, held in outcomes)])
    finish(["fault", "outcome"], lines)


if __name__ == "__main__":
    main()
