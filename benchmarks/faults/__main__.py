"""Cause faults in real runs, with no network and 4 GB of memory for each process.

After each fault, the finished rows must be in a valid file and no process may be left. `--resume`
must then measure only the other rows, and leave no temporary file. This script needs `ip`, and
`unshare` with user namespaces.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.faults import cases
from benchmarks.faults.model import FAULTS
from benchmarks.faults.sandbox import Sandbox, isolate
from benchmarks.harness import finish

LIMITS = (
    *("batch size", "input size", "image pixels", "rows in a plan", "result file"),
    *("cases in an estimate", "denoising steps", "instances"),
)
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


def outcome(name: str, case: Callable[[Sandbox], str]) -> tuple[str, str, bool]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            found = name, case(Sandbox(Path(folder))), True
    except AssertionError as error:
        found = name, " ".join(str(error).split()), False
    print(*found[:2], sep=": ", file=sys.stderr, flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the cases whose name contains this")
    parser.add_argument("--jobs", type=int, default=2)
    args = isolate(parser)
    with ThreadPoolExecutor(args.jobs) as pool:
        chosen = (each for each in single_cases() if args.only in each[0])
        finish(["fault", "outcome"], list(pool.map(lambda case: outcome(*case), chosen)))


if __name__ == "__main__":
    main()
