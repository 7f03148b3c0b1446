"""Run a peer's command, either whole and timed, or cell by cell in turns with our rows."""

import contextlib
import json
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from photofinish.measure import rounds
from photofinish.processes.worker import ENVIRONMENT, Worker

LOG = "output.log"


def environment(threads: int) -> dict[str, str]:
    """Return the variables for every tool. The models are on disk, so no tool needs a network."""
    quiet = {key: value for key, value in ENVIRONMENT.items() if "TELEMETRY" in key}
    return quiet | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(threads)}


def wall_s(arguments: Sequence[object], folder: Path, cwd: Path | None = None) -> float:
    with (folder / LOG).open("w") as log:
        start = time.perf_counter()
        done = subprocess.run(list(map(str, arguments)), cwd=cwd or folder, stdout=log, stderr=log)
        seconds = time.perf_counter() - start
    if done.returncode:
        raise failure(folder)
    return seconds


def failure(folder: Path) -> SystemExit:
    return SystemExit(f"{(folder / LOG).read_text()[-4000:]}\nThe command above failed.")


class PausedPeer:
    """A peer that `turns.py` runs. It answers like a worker, and is suspended between turns."""

    def __init__(self, process: subprocess.Popen[str], folder: Path) -> None:
        self._process, self._folder = process, folder

    @contextlib.contextmanager
    def next_cell(self, warmup: int) -> Iterator[rounds.Runner]:
        self._read()
        call_ms = min(self.ask("timing", 0, max(warmup, 1)))
        self._process.send_signal(signal.SIGSTOP)
        yield rounds.Runner(cast(Worker, self), call_ms)
        self._process.send_signal(signal.SIGCONT)
        print(0, file=self._process.stdin, flush=True)

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGCONT)
        yield
        self._process.send_signal(signal.SIGSTOP)

    def ask(self, method: str, dropped: int, calls: int) -> list[float]:
        print(dropped + calls, file=self._process.stdin, flush=True)
        return self._read()[dropped:]

    def _read(self) -> list[float]:
        if line := self._process.stdout and self._process.stdout.readline():
            return json.loads(line)
        raise failure(self._folder)


@contextlib.contextmanager
def paused(python: Path, main: str, arguments: Sequence[str], folder: Path) -> Iterator[PausedPeer]:
    command = [str(python), "-P", str(Path(__file__).with_name("turns.py")), main, *arguments]
    pipe = subprocess.PIPE
    with (
        (folder / LOG).open("w") as log,
        subprocess.Popen(
            command, cwd=folder, stdin=pipe, stdout=pipe, stderr=log, text=True
        ) as process,
    ):
        try:
            yield PausedPeer(process, folder)
        finally:
            process.kill()
