"""The files that a request names, packed for nodes that do not share this machine's disk."""

import functools
import os
import shutil
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from photofinish.datasets.records import is_table
from photofinish.datasets.tables import holds_images
from photofinish.errors import InputError
from photofinish.request import Request

PATHS = (
    *("data", "calibration_data", "weights", "tokenizer", "loss", "models", "optimizers"),
    *("metric", "candidates", "prompts"),
)
# Of what goes along with a Python file without being named.
MAX_BESIDE_BYTES, MAX_BESIDE_FILES = 2**31, 100_000
LEFT_BEHIND = ("__pycache__", "node_modules")


@dataclass(frozen=True)
class FileBundle:
    """A request with relative paths only. `spelled` maps each path to what the user wrote."""

    request: Request
    spelled: dict[str, str]

    def unpacked(self, root: Path) -> Request:
        """Gives the request for a bundle whose archive was extracted into `root`."""
        folder = root / Path(self.request.folder or "/").relative_to("/")
        folder.mkdir(parents=True, exist_ok=True)
        return replace(self.request, folder=str(folder))


def pack(paths: tuple[Path, ...], archive: Path) -> None:
    with tarfile.open(archive, "w", dereference=True) as tar:
        for path in paths:
            tar.add(path, recursive=False)


def unpack(archive: Path, root: Path) -> None:
    """Write the archive's files and folders under `root`, with no links and no owners.

    `extractall` does the same only with a filter, which Python lacks before 3.11.4.
    """
    with tarfile.open(archive) as tar:
        for member in tar:
            path = root / os.path.normpath(f"/{member.name}").lstrip("/")
            if member.isdir():
                path.mkdir(parents=True, exist_ok=True)
            elif content := tar.extractfile(member):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(member.mode & 0o755 | 0o600)


def bundle_of(request: Request) -> tuple[FileBundle, tuple[Path, ...]]:
    """Gives the request's bundle, and the files and folders that must be packed for it."""
    folder = Path(request.folder or ".").resolve()
    spelled: dict[str, str] = {}
    named: dict[Path, str] = {}

    def moved(option: str, spec: str) -> str:
        file, colon, function = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
        # Unlike `Path.expanduser`, this does not raise for a user who has no home folder.
        path = Path(os.path.normpath(folder / os.path.expanduser(file)))  # noqa: PTH111
        if not path.exists():
            return spec
        named[path] = option
        if not file.startswith(("/", "~")):
            return spec
        spelled[relative := f"./{os.path.relpath(path, folder)}{colon}{function}"] = spec
        return relative

    changed: dict[str, Any] = {
        option: _each(functools.partial(moved, option), getattr(request, option))
        for option in PATHS
    }
    paths = [
        each
        for path, option in named.items()
        for each in _needed(path, option, set(named), request.encoding)
    ]
    bundle = FileBundle(replace(request, folder=str(folder), **changed), spelled)
    return bundle, tuple(dict.fromkeys(paths))


def _each(change: Callable[[str], str], value: Any) -> Any:
    return tuple(map(change, value)) if isinstance(value, tuple) else value and change(value)


def _needed(path: Path, option: str, named: set[Path], encoding: str | None) -> Iterator[Path]:
    yield from _within(path, set()) if path.is_dir() else [path]
    if (suffix := path.suffix.lower()) == ".py":
        root = next(each for each in path.parents if not (each / "__init__.py").exists())
        yield from _limited(path, _within(root, named))
    elif suffix in (".onnx", ".xml"):
        yield from (each for each in path.parent.iterdir() if each.name.startswith(path.stem))
    elif (
        option.endswith("data")
        and path.is_file()
        and is_table(path)
        and holds_images(path, encoding)
    ):
        yield from _within(path.parent, set())


def _within(top: Path, but: set[Path]) -> Iterator[Path]:
    """Yields the folder and everything in it, except hidden files and virtual environments."""
    yield top
    for path in sorted(top.iterdir()):
        if path.name.startswith(".") or path.name in LEFT_BEHIND or path in but:
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not (path / "pyvenv.cfg").exists():
            circular = top.resolve().is_relative_to(path.resolve())
            yield from () if circular else _within(path, but)


def _limited(file: Path, beside: Iterator[Path]) -> Iterator[Path]:
    size = 0
    for count, path in enumerate(beside):
        size += path.stat().st_size
        if size > MAX_BESIDE_BYTES or count > MAX_BESIDE_FILES:
            raise InputError(
                f"the folder of {file} goes to the nodes with it, and holds over "
                f"{MAX_BESIDE_BYTES >> 30} GB or {MAX_BESIDE_FILES:,} files; "
                "put the model and what it needs in a folder of their own"
            )
        yield path
