"""Models that PyTorch saved: an exported program, TorchScript or, if allowed, a pickled module."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from photofinish import InputError, Model, ModelRequest, register_model
from photofinish.datasets.data_spec import resolve
from photofinish.datasets.preprocessing import Input
from photofinish.loading import libraries, torch_archives
from photofinish.loading.adapters import from_inputs, from_module
from photofinish.loading.model_files import existing_file, is_torch_file
from photofinish.loading.signatures import ByPosition
from photofinish.loading.user_files import set_import_path
from photofinish.loading.weights import read_saved


def preload(name: str) -> None:
    """A pickle may name any library's class, and a graph any library's operator."""
    libraries.import_all()


@register_model(
    "FILE.pt2, FILE.pt",
    "a program from torch.export.save, or TorchScript from torch.jit.save",
    matches=is_torch_file,
)
def from_torch_file(request: ModelRequest) -> Model:
    path = existing_file(request.name)
    if (kind := torch_archives.kind_of(path)) == "torchscript":
        model = from_module(torch.jit.load(path, map_location="cpu"), request)
    elif kind == "program":
        model = _exported(path, request)
    else:
        model = from_module(_pickled(path, request), request)
    return dataclasses.replace(model, checkpoint=path.name)


def _pickled(path: Path, request: ModelRequest) -> nn.Module:
    set_import_path([str(path.parent), str(Path.cwd()), *sys.path])
    found = read_saved(path, request.allow_pickle)
    if isinstance(found, nn.Module):
        return found
    build = "write a function that builds the model, and run `photofinish run file.py:function"
    if found is None:
        raise InputError(
            f"{request.name} is a pickle, and loading it can run any code; {build}`, "
            "or add --allow-pickle if you trust the file"
        )
    raise InputError(
        f"{request.name} holds weights and no model; {build} --weights {request.name}`"
    )


def _exported(path: Path, request: ModelRequest) -> Model:
    program = torch_archives.load_program(path, request.allow_pickle)
    values = torch_archives.inputs_of(program)
    tensors = {name: each for name, each in values.items() if torch.is_tensor(each)}
    if not tensors or not all(each.dim() for each in tensors.values()):
        raise InputError(f"each input of {request.name} must begin with the batch dimension")
    data = resolve(request.data, request)
    sizes_given = bool(request.input_shape or request.inputs or (data and data.kind == "arrays"))
    inputs = [_input(name, tensor, sizes_given) for name, tensor in tensors.items()]
    module = ByPosition(torch_archives.plain_graph(program), list(tensors))
    if names := torch_archives.output_names_of(program):
        vars(module)["output_names"] = names
    size = next(iter(tensors.values())).shape[0]
    model = from_inputs(module, inputs, request, path.parent)
    return dataclasses.replace(model, batch_size=size if isinstance(size, int) else None)


def _input(name: str, tensor: torch.Tensor, sizes_given: bool) -> Input:
    """Describe one input.

    A free dimension keeps the size that it was exported with, unless `sizes_given`.
    """
    sizes: list[Any] = list(tensor.shape[1:])
    shape = tuple(s if isinstance(s, int) else None if sizes_given else s.node.hint for s in sizes)
    dtype = "float32" if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")
    return Input(name, shape, dtype)
