"""Functions in a user's own files, named as `file.py:function`."""

import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from photofinish.errors import InputError


def is_function(spec: str) -> bool:
    return bool(re.fullmatch(r".+\.py(:.*)?", spec))


def load_function(spec: str, purpose: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"there is no file {file}; give its path from the current folder")
    # In a package, the file is imported as part of it, so that relative imports work.
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    parts = path.relative_to(root).with_suffix("").parts
    if _taken(parts[0], root) or "." in "".join(parts):
        root, parts = path.parent, (path.stem,)
    if _taken(parts[0], root) or "." in parts[0]:
        raise InputError(f"Python cannot import {file} under the name {path.stem}; rename the file")
    # First on the path, so that the file's neighbours win over installed modules.
    sys.path[:0] = dict.fromkeys([str(root), str(path.parent)])
    sys.path.append(str(Path.cwd()))
    # Bytecode is matched by size and whole seconds, and so can hide a quick edit.
    sys.dont_write_bytecode = True
    function = getattr(importlib.import_module(".".join(parts)), name, None)
    if not callable(function):
        raise InputError(f"name a function of {file} that {purpose}, as in {file}:build")
    return function


def _taken(name: str, folder: Path) -> bool:
    """By a module from elsewhere. One file or package may hold a model, its loss and more."""
    if name not in sys.modules:
        return False
    file = Path(getattr(sys.modules[name], "__file__", None) or "").resolve()
    return file not in (folder / f"{name}.py", folder / name / "__init__.py")
