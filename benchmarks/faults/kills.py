"""Stop a run of each scenario at seeded moments, by `kill -9` or Ctrl-C.

Half of the moments come before the first row is saved, and half after it. No finished row may be
lost, and no process may be left. A run that had finished any row is then resumed, and must measure
only the others.
"""

import argparse
import contextlib
import itertools
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.faults.sandbox import Sandbox, isolate
from benchmarks.faults.subjects import SUBJECTS, Words
from benchmarks.harness import finish

SIGNALS = {"kill": signal.SIGKILL, "ctrl-c": signal.SIGINT}
# Ctrl-C gives a traceback until Python reaches `main`.
EARLIEST_S = 0.2
POLL_S = 0.02


@dataclass(frozen=True)
class WholeRun:
    """A run that nothing stopped, with its seconds before and after the first finished row."""

    words: Words
    rows: int
    before_s: float
    after_s: float


@dataclass(frozen=True)
class Moment:
    """A time since the start of a run, or if it `is_late`, since its first finished row."""

    seconds: float
    is_late: bool


@contextlib.contextmanager
def sandbox_for(words: Words, rows: int = 0) -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory() as folder:
        yield Sandbox(Path(folder), words, rows)


def wait_for_a_row(sandbox: Sandbox, run: subprocess.Popen[str]) -> None:
    while run.poll() is None and not sandbox.finished():
        time.sleep(POLL_S)


def whole_run(words: Words) -> WholeRun:
    with sandbox_for(words) as sandbox:
        start, run = time.monotonic(), sandbox.start_run()
        wait_for_a_row(sandbox, run)
        before_s, ended = time.monotonic() - start, sandbox.end(run)
        assert ended.status == 0, ended.errors[-600:]
        return WholeRun(words, len(sandbox.finished()), before_s, ended.seconds)


def moments_of(whole: WholeRun, seed: str, count: int) -> Iterator[Moment]:
    rng = random.Random(seed)
    for is_late in itertools.islice(itertools.cycle((True, False)), count):
        bounds = (0, whole.after_s) if is_late else (EARLIEST_S, whole.before_s)
        yield Moment(rng.uniform(*bounds), is_late)


def stopped(whole: WholeRun, number: signal.Signals, moment: Moment) -> int:
    """Return how many rows outlived the signal. If the run ends first, try an earlier moment."""
    with sandbox_for(whole.words, whole.rows) as sandbox:
        run = sandbox.start_run()
        if moment.is_late:
            wait_for_a_row(sandbox, run)
        seen = sandbox.finished()
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.wait(moment.seconds)
            sandbox.end(run)
            return stopped(whole, number, replace(moment, seconds=moment.seconds / 2))
        run.send_signal(number)
        ended = sandbox.end(run)
        assert ended.status in (130, -number, 0), ended.errors[-600:]
        kept = len(sandbox.finished())
        assert kept >= len(seen), "a saved row is lost"
        # An estimate takes seconds, and cannot be resumed.
        return sandbox.resume() if kept and whole.words[0] != "estimate" else kept


def outcome(whole: WholeRun, number: signal.Signals, moment: Moment) -> int | None:
    try:
        return stopped(whole, number, moment)
    except AssertionError as error:
        print(f"{whole.words[0]} at {moment}: {error}", file=sys.stderr, flush=True)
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
            moments = moments_of(whole, name, args.moments)
            stops = [pool.submit(outcome, whole, SIGNALS[args.signal], each) for each in moments]
            kept = [each.result() for each in stops]
            faults, late = kept.count(None), sum(map(bool, kept))
            lines.append([name, whole.rows, len(kept), late, faults, not faults])
            print(*lines[-1], sep=" | ", file=sys.stderr, flush=True)
    finish(["subject", "rows", "signals", "after a finished row", "faults"], lines)


if __name__ == "__main__":
    main()
