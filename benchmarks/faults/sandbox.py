"""Real runs in a folder of their own, and the checks that must pass after any fault."""

import argparse
import contextlib
import os
import re
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from photofinish.results.schema import Row, read_results
from photofinish.storage.cache import MANIFEST

MODEL = f"{Path(__file__).with_name('model.py')}:build"
SHORT = ("--device=cpu", "--threads=1", "--iterations=8", "--final-pairs=0")
OPTIONS = (
    *("--input-shape=8", "--batch-sizes=1,5", "--backends=torchscript-fp32,onnx-fp32"),
    *("--examples=16", *SHORT),
)
INFERENCE = ("run", MODEL, *OPTIONS)
ROWS = 6
MEMORY_CAP = 4 * 2**30
MAX_RUN_S = 300


@dataclass(frozen=True)
class Outcome:
    status: int
    errors: str
    seconds: float


def isolate(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Start the script again with no network and with mounts of its own, and parse its options."""
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:
        unshare = ["unshare", "--map-root-user", "--mount", "--net"]
        os.execvp("unshare", [*unshare, *sys.orig_argv, "--inside"])
    # The ranks of a distributed row meet on the loopback interface, which starts switched off.
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # A shell ignores Ctrl-C in what it runs in the background, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return args


def _announced_rows(errors: str) -> int:
    """Return how many rows a run's progress has called finished. Capacity has a line for each."""
    counted = max(map(int, re.findall(r"(\d+)/\d+ rows", errors)), default=0)
    return counted + errors.count(" requests/s: ")


def _as_first_saved(row: Row) -> Row:
    """Leave out what a run works out from several rows, and a capacity's further trials."""
    if row.scaling:
        row = replace(row, scaling=replace(row.scaling, efficiency=None))
    if row.scenario == "capacity":
        row = replace(row, speedup=None, capacity=None, trials=[])
    return replace(row, diagnosis=None)


class Sandbox:
    """A folder to run in. Its processes are recognized by the cache in their environment.

    `words` are the command that `start_run` starts, which measures `rows` rows if nothing stops it.
    """

    def __init__(
        self, folder: Path, words: tuple[object, ...] = INFERENCE, rows: int = ROWS
    ) -> None:
        self.folder, self._words, self._rows = folder, words, rows
        self.cache, self.temporary = folder / "cache", folder / "tmp"
        self.out = folder / "out/rows.json"
        for each in (self.cache, self.temporary, self.out.parent):
            each.mkdir(parents=True)

    def start(self, *words: object, **variables: str) -> subprocess.Popen[str]:
        own = {"PHOTOFINISH_CACHE": str(self.cache), "TMPDIR": str(self.temporary)}
        return subprocess.Popen(
            [sys.executable, "-m", "photofinish", *map(str, words)],
            env=os.environ | own | variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP,) * 2),
        )

    def start_run(self, *words: object, **variables: str) -> subprocess.Popen[str]:
        return self.start(*self._words, "--out", self.out, *words, **variables)

    def end(self, run: subprocess.Popen[str], before: str = "") -> Outcome:
        """Wait for the run, and check that it kept every finished row and left no process."""
        start = time.monotonic()
        errors = before + run.communicate(timeout=MAX_RUN_S)[1]
        seconds = time.monotonic() - start
        assert "Traceback" not in errors, f"a traceback: {errors[-600:]}"
        _, alive = psutil.wait_procs(list(self._processes()), timeout=5)
        assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE], alive
        saved = read_results(self.out).rows if self.out.exists() else []
        assert len(saved) >= _announced_rows(errors), "a finished row is lost"
        return Outcome(run.returncode, errors, seconds)

    def finished(self) -> list[Row]:
        """Return the finished rows without what a run adds to them later."""
        rows = read_results(self.out).rows if self.out.exists() else []
        return [_as_first_saved(row) for row in rows if row.status == "ok"]

    def resume(self) -> int:
        """Resume the run, check its rows, and return how many it kept from before."""
        kept = self.finished()
        ended = self.end(self.start_run("--resume"))
        assert ended.status == 0, ended.errors[-600:]
        rows = self.finished()
        # How many settings of a capacity are measured depends on their times.
        searches = any(row.scenario == "capacity" for row in rows)
        assert searches or len(rows) == self._rows, ended.errors[-600:]
        assert all(row in rows for row in kept), "a finished row has changed"
        assert _announced_rows(ended.errors) == len(rows) - len(kept), (
            "a finished row was measured again"
        )
        assert not (left := self._leftovers()), f"left over: {left}"
        return len(kept)

    def _leftovers(self) -> list[Path]:
        entries = self.cache.glob("artifacts/*")
        return [
            *(each for each in self.out.parent.iterdir() if each != self.out),
            *self.cache.glob("scratch/*"),
            *(each for each in entries if not (each / MANIFEST).exists()),
            *(each for each in self.temporary.rglob("*") if each.is_file()),
        ]

    def _processes(self) -> Iterator[psutil.Process]:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("PHOTOFINISH_CACHE") == str(self.cache):
                    yield process
