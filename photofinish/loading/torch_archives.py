"""Reads the archives that PyTorch saves a whole model in: TorchScript, and exported programs."""

import contextlib
import logging
import re
import zipfile
from pathlib import Path
from typing import Any, Literal

import torch
from torch import fx
from torch.export.graph_signature import InputKind
from torch.export.passes import move_to_device_pass

from photofinish.errors import InputError, one_line
from photofinish.loading.weights import refusing_pickles

# These assertions would refuse another precision or device, and they compute nothing.
ASSERTIONS = re.compile(r"aten\.(_assert_|sym_constrain_range)")


def kind_of(path: Path) -> Literal["torchscript", "program"] | None:
    """Tell what a file holds by its content, since `.pt` is used for all formats."""
    members: list[str] = []
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    names = {Path(member).name for member in members}
    if any("/aotinductor/" in member for member in members):
        raise InputError(
            f"{path.name} is compiled already; save the program with torch.export.save"
        )
    if "constants.pkl" in names:
        return "torchscript"
    return "program" if names & {"archive_format", "serialized_exported_program.json"} else None


def load_program(path: Path, allow_pickle: bool) -> torch.export.ExportedProgram:
    logging.getLogger("torch.export").setLevel(logging.CRITICAL)
    try:
        with contextlib.nullcontext() if allow_pickle else refusing_pickles(path):
            return move_to_device_pass(torch.export.load(path), "cpu")
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot load {path.name} ({one_line(error, 160)}); "
            f"export it again with torch {torch.__version__}"
        ) from error


def inputs_of(program: torch.export.ExportedProgram) -> dict[str, Any]:
    """Map the name of each of the caller's inputs to a fake tensor, or to its constant value."""
    specs = program.graph_signature.input_specs
    pairs = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    return {
        node.name: node.meta["val"] for node, spec in pairs if spec.kind == InputKind.USER_INPUT
    }


def output_names_of(program: torch.export.ExportedProgram) -> list[str]:
    spec = program.call_spec.out_spec
    named = isinstance(spec.context, list) and len(spec.context) == spec.num_leaves
    return list(map(str, spec.context)) if named else []


def plain_graph(program: torch.export.ExportedProgram) -> fx.GraphModule:
    """Return the program as a graph module that can be copied, cast and moved.

    The module takes only the tensors among the inputs, and returns a flat tuple.
    """
    module = program.module(check_guards=False)
    graph = module.graph
    graph.set_codegen(fx.graph.CodeGen())
    given = zip(graph.find_nodes(op="placeholder"), inputs_of(program).values(), strict=True)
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
