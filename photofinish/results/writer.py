"""Writes the result file during a run. The file is always complete, and has one writer."""

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from photofinish.errors import InputError
from photofinish.results.schema import (
    FORMAT,
    MAX_FILE_MB,
    MB,
    Final,
    Limits,
    Machine,
    Results,
    Row,
    read_results,
)
from photofinish.storage.growing_file import GrowingFile
from photofinish.storage.paths import draft_of, results_folder

MACHINE_ID = "m1"
LOCK_SUFFIX = ".photofinish-lock"


class ResultFile:
    def __init__(self, path: Path, start: Results) -> None:
        self.path = path
        self.rows = {row.id: row for row in start.rows}
        self.finals = list(start.finals)
        self.limits = start.limits
        self.machines = start.machines
        self.searches = start.searches
        self.requests = start.requests
        self._start, self._file, self._machine_is_set = start, GrowingFile(path), False
        # Each row and final is encoded once, so that saving stays cheap in a long run.
        self._rows = {row.id: _line(row) for row in start.rows}
        self._finals = list(map(_line, start.finals))

    @property
    def results(self) -> Results:
        return dataclasses.replace(
            self._start, limits=self.limits, finals=self.finals, rows=list(self.rows.values())
        )

    def set_machine(self, machine: Machine) -> None:
        """Records the machine, and refuses a file from another one. A run may leave the GPU out."""
        if self._machine_is_set and not machine.gpu:
            return
        self.machines.setdefault(MACHINE_ID, machine)
        for known in (each for each in self.machines.values() if each != machine):
            old, new = (vars(each) | each.versions for each in (known, machine))
            key = next(k for k in old | new if k != "versions" and old.get(k) != new.get(k))
            raise InputError(
                f"{self.path} was measured with {key} {old.get(key)}, and this run has "
                f"{new.get(key)}; leave out --resume and write to another file"
            )
        self._machine_is_set = True

    def id_of(self, machine: Machine) -> str:
        """Returns the id of a cluster node's machine. Identical machines share an id."""
        ids = (f"m{number}" for number in itertools.count(1))
        return next(each for each in ids if self.machines.setdefault(each, machine) == machine)

    def add_row(self, row: Row) -> None:
        self.add([row])

    def add_final(self, final: Final) -> None:
        self.add(finals=[final])

    def add(
        self, rows: Sequence[Row] = (), finals: Sequence[Final] = (), instead_of: Sequence[Row] = ()
    ) -> None:
        """Adds rows and finals in one save, and removes the rows `instead_of` and their finals."""
        if gone := {row.id for row in instead_of}:
            for row_id in gone - {row.id for row in rows}:
                del self.rows[row_id], self._rows[row_id]
            kept = [index for index, final in enumerate(self.finals) if final.first not in gone]
            self.finals = [self.finals[index] for index in kept]
            self._finals = [self._finals[index] for index in kept]
        self._rows |= {row.id: _line(row) for row in rows}
        self.rows |= {row.id: row for row in rows}
        self.finals += finals
        self._finals += map(_line, finals)
        self._save()

    def _save(self) -> None:
        """Saves the file, with the parts that change most often at its end."""
        head = {"format": FORMAT, "created": self._start.created, "limits": self.limits}
        tail = {"searches": self.searches, "requests": self.requests}
        parts = [
            _encode(head | {"machines": self.machines})[:-1] + b',"rows":[',
            *_listed(list(self._rows.values())),
            b'\n],"finals":[',
            *_listed(self._finals),
            b"\n]," + _encode(tail)[1:] + b"\n",
        ]
        if sum(map(len, parts)) > MAX_FILE_MB * MB:
            raise OSError(
                f"{self.path} would pass {MAX_FILE_MB} MB, the most for a result file; "
                "measure the rest into another --out"
            )
        try:
            self._file.save(parts)
        except OSError as error:
            raise OSError(f"cannot save {self.path} ({error.strerror}); make room") from error


@contextlib.contextmanager
def open_result_file(
    path: Path | None, *, resume: bool = False, overwrite: bool = False, resumable: bool = True
) -> Iterator[ResultFile]:
    """Locks the file and checks that it is writable. Nothing is written until the first row."""
    if path is None:
        name = f"run-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}.json"
        path = newest_run() if resume else results_folder() / name
    if path.is_dir():
        raise InputError(f"{path} is a folder; give --out a file, such as {path / 'run.json'}")
    path = path.resolve()
    with _locked(path):
        if path.exists() and not (resume or overwrite):
            going_on = "--resume to go on with it or " if resumable else ""
            raise InputError(f"{path} exists; add {going_on}--overwrite to replace it")
        if resume and path.exists():
            start = read_results(path)
        else:
            created = datetime.now(UTC).isoformat(timespec="seconds")
            start = Results(created=created, limits=Limits(), rows=[])
        yield ResultFile(path, start)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Holds a lock beside the file, where runs with different caches see it too."""
    lock = FileLock(path.with_name(f".{path.name}{LOCK_SUFFIX}"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for left in path.parent.glob(f".*{LOCK_SUFFIX}"):
            with contextlib.suppress(OSError), FileLock(left, timeout=0):
                _remove_lock(left)
        # Another run may hold the lock for a moment while it looks for stale locks, as above.
        lock.acquire(timeout=0.5)
    except Timeout:
        raise InputError(f"another run is writing {path}; wait, or give another --out") from None
    except OSError as error:
        raise _unwritable(path, error) from error
    try:
        try:
            draft_of(path).write_bytes(b"\n")
            draft_of(path).unlink()
        except OSError as error:
            raise _unwritable(path, error) from error
        yield
    finally:
        _remove_lock(Path(lock.lock_file))
        lock.release()


def _remove_lock(lock: Path) -> None:
    """Removes a lock file that this process holds, and the drafts of its run."""
    GrowingFile(lock.with_name(lock.name[1:].removesuffix(LOCK_SUFFIX))).tidy()
    lock.unlink(missing_ok=True)


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"cannot write to {path.parent} ({error.strerror}); give --out another place")


def newest_run() -> Path:
    runs = list(results_folder().glob("run-*.json"))
    if not runs:
        raise InputError(
            f"there is no run in {results_folder()}; name a result file, or run a benchmark first"
        )
    return max(runs, key=lambda path: path.stat().st_mtime)


def _encode(value: object) -> bytes:
    return json.dumps(value, default=vars, separators=(",", ":"), allow_nan=False).encode()


def _line(value: Row | Final) -> bytes:
    return b",\n" + _encode(value)


def _listed(lines: list[bytes]) -> list[bytes]:
    return [line[1:] for line in lines[:1]] + lines[1:]
