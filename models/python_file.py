"""A user's own model: `file.py:function`, which returns a `Model` or a bare module."""

import dataclasses
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from photofinish import InputError, Model, ModelRequest, register_model
from photofinish.interfaces import Inputs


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
    if not isinstance(made, torch.nn.Module):
        raise InputError(
            f"{request.name} returns {type(made).__name__}; "
            "return an nn.Module or a photofinish.Model"
        )
    if (shape := request.input_shape) is None:
        raise InputError(f"give the shape of one input to {request.name}: --input-shape 3,224,224")
    name = next(iter(inspect.signature(made.forward).parameters))

    def noise(seeds: Sequence[int]) -> Inputs:
        generators = (torch.Generator().manual_seed(seed) for seed in seeds)
        return {name: torch.stack([torch.randn(shape, generator=each) for each in generators])}

    return Model(
        module=made, task="tensor", preprocess=noise, random_weights=request.random_weights
    )


def _function(spec: str) -> Callable[[], object]:
    file, _, name = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"there is no file {file}; give its path from the current folder")
    if path.stem in sys.modules or "." in path.stem:
        raise InputError(f"Python cannot import {file} under the name {path.stem}; rename the file")
    # First on the path, so that the file's neighbours win over installed modules.
    sys.path.insert(0, str(path.parent))
    # Bytecode is matched by size and whole seconds, and so can hide a quick edit.
    sys.dont_write_bytecode = True
    function = getattr(importlib.import_module(path.stem), name, None)
    if not callable(function):
        raise InputError(f"name a function of {file} that builds the model, as in {file}:build")
    return function
