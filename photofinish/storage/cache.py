"""The cache: folders that are built once, and scratch folders that last for one run.

The cache folder may hold the user's own files too. Everything that is made here therefore has a
name that ends in `MARK`, and nothing else is ever removed. Unlike a marker file, a name exists for
as long as its folder does, whenever the process is killed.
"""

import contextlib
import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from photofinish.errors import InputError
from photofinish.storage.paths import cache_folder

MANIFEST = "manifest.json"
MARK = ".photofinish-cache"


@dataclass(frozen=True)
class Entry:
    folder: Path
    build_s: float
    reused: bool


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def digest_files(paths: Iterable[Path]) -> str:
    """Return a hash of the files' contents that does not depend on their names or order."""
    hashes = []
    for path in paths:
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(sorted(hashes))


def lock(name: str) -> FileLock:
    """Return a lock between processes, which the system frees when its holder dies."""
    return FileLock(_subfolder("locks") / (name.removesuffix(MARK) + MARK))


def entry(name: str, key: object, make: Callable[[Path], object]) -> Entry:
    """Return the cache entry for this name and key.

    If no complete one exists, call `make` on an empty folder first.
    """
    folder = cache_folder() / "artifacts" / f"{name}-{digest(key)}{MARK}"
    with lock(folder.name):
        if (build_s := _recorded_build_s(folder)) is not None:
            return Entry(folder, build_s, reused=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        start = time.perf_counter()
        try:
            make(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        build_s = time.perf_counter() - start
        # The manifest comes last, so a build that was killed leaves none.
        (folder / MANIFEST).write_text(json.dumps({"build_s": build_s, "sizes": _sizes(folder)}))
        return Entry(folder, build_s, reused=False)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Yield a folder that is removed afterwards, or by the next run if this one is killed."""
    parent = _subfolder("scratch")
    with lock("scratch"):
        for leftover in _own_folders(parent):
            with contextlib.suppress(Timeout), FileLock(leftover / "in-use", timeout=0):
                shutil.rmtree(leftover, ignore_errors=True)
        _remove_half_built()
        folder = Path(tempfile.mkdtemp(suffix=MARK, dir=parent))
        in_use = FileLock(folder / "in-use")
        in_use.acquire()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        in_use.release()


def _subfolder(name: str) -> Path:
    folder = cache_folder() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise InputError(
            f"cannot make the folder {folder} ({error.strerror}); "
            "set PHOTOFINISH_CACHE to a folder that you can write to"
        ) from error
    return folder


def _own_folders(parent: Path) -> list[Path]:
    return [each for each in parent.glob(f"*{MARK}") if each.is_dir() and not each.is_symlink()]


def _remove_half_built() -> None:
    for folder in _own_folders(cache_folder() / "artifacts"):
        if not (folder / MANIFEST).exists():
            with contextlib.suppress(Timeout), lock(folder.name).acquire(timeout=0):
                if not (folder / MANIFEST).exists():
                    shutil.rmtree(folder, ignore_errors=True)


def _sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path != folder / MANIFEST)
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def _recorded_build_s(folder: Path) -> float | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
    except (FileNotFoundError, ValueError):
        return None
    return manifest["build_s"] if manifest["sizes"] == _sizes(folder) else None
