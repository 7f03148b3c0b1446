"""Pickles an object for an export, with a copy of the code of photofinish that it needs."""

import ast
import importlib.util
import inspect
import pickle
import pkgutil
import re
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

OWN, COPY = "photofinish", "predict_runtime"


def save_with_code(value: object, file: Path) -> None:
    """Saves a value so that it loads from the package `COPY`, which is written beside the file."""
    wanted: set[str] = set()

    class Pickler(pickle.Pickler):
        def reducer_override(self, each: Any) -> Any:
            is_code = inspect.isclass(each) or inspect.isfunction(each)
            if not (is_code and each.__module__.startswith(f"{OWN}.")):
                return NotImplemented
            wanted.add(each.__module__)
            return pkgutil.resolve_name, (f"{name_in_copy(each.__module__)}:{each.__qualname__}",)

    torch.save(value, file, types.SimpleNamespace(Pickler=Pickler, __name__="pickle"))
    copied: set[str] = set()
    while name := min(wanted - copied, default=None):
        copied.add(name)
        source = _file_of(name).read_text("utf-8")
        wanted.update(_own_imports(name, source))
        copy = file.parent / f"{name_in_copy(name).replace('.', '/')}.py"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(re.sub(rf"(?m)^( *from ){OWN}\.", rf"\1{COPY}.", source), "utf-8")


def name_in_copy(module: str) -> str:
    return COPY + module.removeprefix(OWN)


def _file_of(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    return Path(spec.origin or "") if spec else Path()


def _own_imports(module: str, source: str) -> Iterator[str]:
    """Yields the modules of photofinish that a module imports anywhere in its source."""
    for node in (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.ImportFrom)):
        relative = "." * node.level + (node.module or "")
        name = importlib.util.resolve_name(relative, module.rpartition(".")[0])
        if name.startswith(f"{OWN}."):
            is_package = _file_of(name).name in ("__init__.py", "")
            yield from (f"{name}.{each.name}" for each in node.names) if is_package else [name]
