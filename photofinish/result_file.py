"""The file that a run keeps current: always whole, and written by one run at a time."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from filelock import Timeout

from photofinish import cache
from photofinish.errors import InputError
from photofinish.folders import draft_of, results_folder, write_whole
from photofinish.results import Final, Limits, Machine, Results, Row, read_results

MACHINE_ID = "m1"


class ResultFile:
    def __init__(self, path: Path, start: Results) -> None:
        self.path = path
        self.rows = {row.id: row for row in start.rows}
        self.finals = list(start.finals)
        self.limits = start.limits
        self.searches = start.searches
        self.requests = start.requests
        self._start = start
        # Each row is encoded once, so that saving stays cheap in a long run.
        self._lines = {row.id: _encode(row) for row in start.rows}

    @property
    def results(self) -> Results:
        return dataclasses.replace(
            self._start, limits=self.limits, finals=self.finals, rows=list(self.rows.values())
        )

    def set_machine(self, machine: Machine) -> None:
        """A run adds rows only to a file of its own machine."""
        known = self._start.machines.setdefault(MACHINE_ID, machine)
        if known != machine:
            old, new = (vars(each) | each.versions for each in (known, machine))
            key = next(k for k in old | new if k != "versions" and old.get(k) != new.get(k))
            raise InputError(
                f"{self.path} was measured with {key} {old.get(key)}, and this run has "
                f"{new.get(key)}; leave out --resume and write to another file"
            )

    def add_row(self, row: Row) -> None:
        self._lines[row.id] = _encode(row)
        self.rows[row.id] = row
        self._save()

    def add_final(self, final: Final) -> None:
        self.finals.append(final)
        self._save()

    def _save(self) -> None:
        head = _encode(dataclasses.replace(self.results, rows=[])).removesuffix("]}")
        rows = ",\n".join(self._lines.values())
        write_whole(self.path, f"{head}\n{rows}\n]}}\n".encode())


@contextlib.contextmanager
def open_result_file(
    path: Path | None, *, resume: bool = False, overwrite: bool = False, resumable: bool = True
) -> Iterator[ResultFile]:
    """Claims the file and proves it writable. Nothing is written until the first row."""
    if path is None:
        name = f"run-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}.json"
        path = newest_run() if resume else results_folder() / name
    if path.is_dir():
        raise InputError(f"{path} is a folder; give --out a file, such as {path / 'run.json'}")
    path = path.resolve()
    claim = cache.lock(f"results-{cache.digest(path)}")
    try:
        claim.acquire(timeout=0)
    except Timeout:
        raise InputError(f"another run is writing {path}; wait, or give another --out") from None
    try:
        if path.exists() and not (resume or overwrite):
            going_on = "--resume to go on with it or " * resumable
            raise InputError(f"{path} exists; add {going_on}--overwrite to replace it")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft_of(path).touch()
            draft_of(path).unlink()
        except OSError as error:
            raise InputError(
                f"cannot write to {path.parent} ({error.strerror}); give --out another place"
            ) from error
        if resume and path.exists():
            yield ResultFile(path, read_results(path))
        else:
            created = datetime.now(UTC).isoformat(timespec="seconds")
            yield ResultFile(path, Results(created=created, limits=Limits(), rows=[]))
    finally:
        claim.release()


def newest_run() -> Path:
    runs = list(results_folder().glob("run-*.json"))
    if not runs:
        raise InputError(
            f"there is no run in {results_folder()}; name a result file, or run a benchmark first"
        )
    return max(runs, key=lambda path: path.stat().st_mtime)


def _encode(value: Row | Results) -> str:
    return json.dumps(dataclasses.asdict(value), separators=(",", ":"), allow_nan=False)
