"""Models that PyTorch saved: an exported program, TorchScript or, if allowed, a pickled module."""

import contextlib
import dataclasses
import logging
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind
from torch.export.passes import move_to_device_pass

from photofinish import InputError, Model, ModelRequest, register_model
from photofinish.datasets.data_spec import resolve
from photofinish.datasets.preprocessing import Input
from photofinish.errors import one_line
from photofinish.loading import libraries
from photofinish.loading.adapters import from_inputs, from_module
from photofinish.loading.model_files import existing_file, is_torch_file
from photofinish.loading.signatures import ByPosition
from photofinish.loading.user_files import set_import_path
from photofinish.loading.weights import read_saved, refusing_pickles

# These assertions would refuse another precision or device, and they compute nothing.
ASSERTIONS = re.compile(r"aten\.(_assert_|sym_constrain_range)")


def preload(name: str) -> None:
    """A pickle may name any library's class, and a graph any library's operator."""
    libraries.import_all()


@register_model(
    "FILE.pt2, FILE.pt",
    "a program from torch.export.save, or TorchScript from torch.jit.save",
    matches=is_torch_file,
)
def from_torch_file(request: ModelRequest) -> Model:
    """Load a saved model. The file's content decides its format, since `.pt` is used for all."""
    path = existing_file(request.name)
    members: list[str] = []
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    names = {Path(member).name for member in members}
    if any("/aotinductor/" in member for member in members):
        raise InputError(
            f"{path.name} is compiled already; save the program with torch.export.save"
        )
    if "constants.pkl" in names:
        model = from_module(torch.jit.load(path, map_location="cpu"), request)
    elif names & {"archive_format", "serialized_exported_program.json"}:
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
    logging.getLogger("torch.export").setLevel(logging.CRITICAL)
    try:
        with contextlib.nullcontext() if request.allow_pickle else refusing_pickles(path):
            program = move_to_device_pass(torch.export.load(path), "cpu")
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot load {request.name} ({one_line(error, 160)}); "
            f"export it again with torch {torch.__version__}"
        ) from error
    specs = program.graph_signature.input_specs
    nodes = program.graph.find_nodes(op="placeholder")
    given = [
        node for node, spec in zip(nodes, specs, strict=True) if spec.kind == InputKind.USER_INPUT
    ]
    values = {node.name: node.meta["val"] for node in given}
    tensors = {name: each for name, each in values.items() if torch.is_tensor(each)}
    if not tensors or not all(each.dim() for each in tensors.values()):
        raise InputError(f"each input of {request.name} must begin with the batch dimension")
    data = resolve(request.data, request)
    sizes_given = bool(request.input_shape or request.inputs or (data and data.kind == "arrays"))
    inputs = [_input(name, tensor, sizes_given) for name, tensor in tensors.items()]
    module = ByPosition(_plain_graph(program, list(values.values())), list(tensors))
    spec = program.call_spec.out_spec
    if isinstance(spec.context, list) and len(spec.context) == spec.num_leaves:
        vars(module)["output_names"] = list(map(str, spec.context))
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


def _plain_graph(program: torch.export.ExportedProgram, values: list[Any]) -> fx.GraphModule:
    """Return the program as a graph module that can be copied, cast and moved.

    The module takes only the tensors among the inputs, and returns a flat tuple.
    """
    module = program.module(check_guards=False)
    graph = module.graph
    graph.set_codegen(fx.graph.CodeGen())
    given = zip(graph.find_nodes(op="placeholder"), values, strict=True)
    constants = {node: value for node, value in given if not torch.is_tensor(value)}
    for node in constants:
        for user in list(node.users):
            user.args = fx.node.map_arg(user.args, lambda each: constants.get(each, each))
        graph.erase_node(node)
    inputs = list(graph.find_nodes(op="placeholder"))
    with graph.inserting_after(inputs[-1]):
        device = graph.call_function(getattr, (inputs[0], "device"))
    for node in list(graph.nodes):
        if ASSERTIONS.match(str(node.target)):
            graph.erase_node(node)
        elif node.op == "call_function":
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda a: device if isinstance(a, torch.device) else a
            )
    graph.eliminate_dead_code(lambda node: node.is_impure() or "aten." in str(node.target))
    return fx.GraphModule(module, graph)
