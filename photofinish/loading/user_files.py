"""Imports functions from a user's files, named as `file.py:function`, and modules beside them."""

import ast
import contextlib
import importlib
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from photofinish.errors import InputError
from photofinish.loading.model_files import existing_file


def is_function(spec: str) -> bool:
    return bool(re.fullmatch(r".+\.py(:.*)?", spec))


def file_of(spec: str) -> str:
    return spec.rpartition(":")[0] if ".py:" in spec else spec


def load_function(spec: str, purpose: str) -> Callable[..., Any]:
    file = file_of(spec)
    path, name = existing_file(file).resolve(), spec[len(file) + 1 :]
    # In a package, the file is imported as part of it, so that relative imports work.
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    parts = path.relative_to(root).with_suffix("").parts
    if _taken(parts[0], root) or "." in "".join(parts):
        root, parts = path.parent, (path.stem,)
    if _taken(parts[0], root) or "." in parts[0]:
        raise InputError(f"Python cannot import {file} under the name {path.stem}; rename the file")
    # The folder goes first on the path, so that the file's neighbours win over installed modules.
    set_import_path([*dict.fromkeys([str(root), str(path.parent)]), *sys.path, str(Path.cwd())])
    # Bytecode is matched by size and whole seconds, and so can hide a quick edit.
    sys.dont_write_bytecode = True
    with refusing_exit(file):
        function = getattr(importlib.import_module(".".join(parts)), name, None)
    if not callable(function):
        raise InputError(f"name a function of {file} that {purpose}, as in {file}:build")
    return function


@contextlib.contextmanager
def refusing_exit(name: str) -> Iterator[None]:
    """Explain a `SystemExit` from the user's code, such as argparse raises."""
    try:
        yield
    except SystemExit as error:
        raise InputError(
            f"{name} exits ({error.code}) when it is run with no command-line arguments; give "
            'its options defaults, or move that code under `if __name__ == "__main__":`'
        ) from error


def set_import_path(import_path: Sequence[str]) -> None:
    """Set `sys.path`, and let the modules in its new folders win over preloaded ones.

    A worker starts with hundreds of packages imported, and `import` would return one of those in
    place of a user's module of the same name. A package gives way only if the user's code imports
    that name, so an unrelated `onnx.py` beside the model does no harm.
    """
    added = [Path(each).absolute() for each in import_path if each not in sys.path]
    sys.path[:] = import_path
    for folder in added:
        # A package's own modules, such as its `logging.py`, go by their dotted names.
        if (folder / "__init__.py").exists():
            continue
        names = {each.name for each in pkgutil.iter_modules([str(folder)])}
        hidden = {name for name in names - {"photofinish", "__main__"} if _is_hidden(name, folder)}
        if hidden:
            _unload(hidden.intersection(_imported_names(folder)))


def _taken(name: str, folder: Path) -> bool:
    """Return whether a module from outside `folder` is imported under this name."""
    if name not in sys.modules:
        return False
    file = Path(getattr(sys.modules[name], "__file__", None) or "").resolve()
    return file not in (folder.resolve() / f"{name}.py", folder.resolve() / name / "__init__.py")


def _is_hidden(name: str, folder: Path) -> bool:
    """Return whether a fresh Python would import `name` from `folder`, but this one would not."""
    if not _taken(name, folder):
        return False
    loaded = getattr(sys.modules[name], "__spec__", None)
    found = PathFinder.find_spec(name)
    if not (loaded and loaded.has_location and found and found.origin):
        return False
    return Path(found.origin).absolute() in (folder / f"{name}.py", folder / name / "__init__.py")


def _imported_names(folder: Path) -> Iterator[str]:
    """Yield the top-level names that the folder's modules and packages import."""
    for file in folder.glob("*.py"):
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    yield node.module.partition(".")[0]
    for package in folder.glob("*/__init__.py"):
        yield from _imported_names(package.parent)


def _unload(packages: set[str]) -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] in packages:
            del sys.modules[name]
