"""Stop a run of each scenario at seeded moments, by `kill -9` or Ctrl-C.

No finished row may be lost, and no process may be left. A run that had finished any row is then
resumed, and must measure only the others.
"""

import argparse
import contextlib
import random
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.faults.sandbox import Sandbox, isolate
from benchmarks.faults.subjects import SUBJECTS, Words
from benchmarks.harness import finish

SIGNALS = {"kill": signal.SIGKILL, "ctrl-c": signal.SIGINT}
# Ctrl-C gives a traceback until Python reaches `main`.
EARLIEST_S = 0.2


@dataclass(frozen=True)
class WholeRun:
    """A run that nothing stopped."""

    words: Words
    rows: int
    seconds: float


@contextlib.contextmanager
def sandbox_for(words: Words, rows: int = 0) -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory() as folder:
        yield Sandbox(Path(folder), words, rows)


def whole_run(words: Words) -> WholeRun:
    with sandbox_for(words) as sandbox:
        ended = sandbox.end(sandbox.start_run())
        assert ended.status == 0, ended.errors[-600:]
        return WholeRun(words, len(sandbox.finished()), ended.seconds)


def stopped(whole: WholeRun, number: signal.Signals, after_s: float) -> int:
    """Return how many rows outlived the signal. If the run ends first, try an earlier moment."""
    with sandbox_for(whole.words, whole.rows) as sandbox:
        run = sandbox.start_run()
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.wait(after_s)
            sandbox.end(run)
            return stopped(whole, number, 0.85 * after_s)
        run.send_signal(number)
        ended = sandbox.end(run)
        assert ended.status in (130, -number, 0), ended.errors[-600:]
        kept = len(sandbox.finished())
        # An estimate takes seconds, and cannot be resumed.
        return sandbox.resume() if kept and whole.words[0] != "estimate" else kept


def outcome(whole: WholeRun, number: signal.Signals, after_s: float) -> int | None:
    try:
        return stopped(whole, number, after_s)
    except AssertionError as error:
        print(f"{whole.words[0]} at {after_s:.2f} s: {error}", file=sys.stderr, flush=True)
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moments", type=int, default=25, help="signals for each subject")
    parser.add_argument("--signal", choices=SIGNALS, default="kill")
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    parser.add_argument("--jobs", type=int, default=2)
    args, lines = isolate(parser), []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        subjects = [SUBJECTS[name](Path(folder)) for name in args.only]
        for name, whole in zip(args.only, list(pool.map(whole_run, subjects)), strict=True):
            # Late moments are more likely, since a run spends its first seconds on imports.
            rng, end_s = random.Random(name), whole.seconds
            moments_s = [rng.triangular(EARLIEST_S, end_s, end_s) for _ in range(args.moments)]
            stops = [pool.submit(outcome, whole, SIGNALS[args.signal], s) for s in moments_s]
            kept = [each.result() for each in stops]
            faults, late = kept.count(None), sum(map(bool, kept))
            lines.append([name, whole.rows, f"{end_s:.0f}", len(kept), late, faults, not faults])
            print(*lines[-1], sep=" | ", file=sys.stderr, flush=True)
    finish(["subject", "rows", "seconds", "signals", "after a finished row", "faults"], lines)


if __name__ == "__main__":
    main()
