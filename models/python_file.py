"""A user's own model: `file.py:function`, which returns a module or a `Model`."""

import dataclasses
import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path

from torch import nn

from photofinish import InputError, Model, ModelRequest, register_model
from photofinish.inference.bare import from_module


@register_model(
    "FILE.py:FUNCTION",
    "your own function, which returns an nn.Module or a photofinish.Model",
    matches=re.compile(r".+\.py(:.*)?").fullmatch,
)
def from_file(request: ModelRequest) -> Model:
    made = _function(request.name)()
    if isinstance(made, Model):
        random_weights = made.random_weights or request.random_weights
        return dataclasses.replace(made, random_weights=random_weights)
    module, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{request.name} returns {type(module).__name__}; "
            "return an nn.Module, a pair of one and its inputs, or a photofinish.Model"
        )
    return from_module(module, request, inputs)


def _function(spec: str) -> Callable[[], object]:
    file, _, name = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"there is no file {file}; give its path from the current folder")
    # In a package, the file is imported as part of it, so that relative imports work.
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    parts = path.relative_to(root).with_suffix("").parts
    if parts[0] in sys.modules or "." in "".join(parts):
        root, parts = path.parent, (path.stem,)
    if parts[0] in sys.modules or "." in parts[0]:
        raise InputError(f"Python cannot import {file} under the name {path.stem}; rename the file")
    # First on the path, so that the file's neighbours win over installed modules.
    sys.path[:0] = dict.fromkeys([str(root), str(path.parent)])
    sys.path.append(str(Path.cwd()))
    # Bytecode is matched by size and whole seconds, and so can hide a quick edit.
    sys.dont_write_bytecode = True
    function = getattr(importlib.import_module(".".join(parts)), name, None)
    if not callable(function):
        raise InputError(f"name a function of {file} that builds the model, as in {file}:build")
    return function
