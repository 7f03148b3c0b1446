"""Gives a user's own ONNX file the model's inputs and outputs, and leaves its nodes as they are."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from photofinish import Build, Target, Variant
from photofinish.interfaces import Precision
from photofinish.loading.model_files import is_onnx_file
from photofinish.loading.onnx_interface import QUANTIZED, data_files, load_graph, stored_tensors

from .._common.artifacts import write_facts
from .._common.candidates import check_shape, match_inputs, match_outputs
from .graphs import BATCH, add_node, run_once, save

HALF: dict[ir.DataType, Precision] = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}
# PyTorch's tracer writes the opsets in this range.
MIN_OPSET, MAX_OPSET = 9, 20


def variant_for(file: Path, allow_pickle: bool) -> Variant | None:
    if not is_onnx_file(file.name):
        return None
    graph = (model := load_graph(file)).graph
    if not (inputs := _inputs(graph)) or not graph.outputs:
        raise ValueError("its graph has no inputs or no outputs")
    halves = (HALF.get(each.dtype) for each in graph.initializers.values() if each.dtype)
    precision: Precision = next(filter(None, halves), "fp32")
    if any(QUANTIZED.search(node.op_type) for node in ir.traversal.RecursiveGraphIterator(graph)):
        precision = "int8"
    sizes = (size for each in inputs for size in (each.shape[1:] if each.shape else [None]))
    is_free = not all(isinstance(size, int) for size in sizes)
    return Variant(
        name=file.name,
        precision=precision,
        shapes="free" if is_free else "fixed",
        options={"beside": data_files(file, stored_tensors(model))},
    )


def candidate_graph(build: Build, target: Target) -> Path:
    file = Path(target.variant.options["file"])
    theirs = _inputs(load_graph(file).graph)
    sources = match_inputs([str(each.name) for each in theirs], target)
    for value, source in zip(theirs, sources, strict=True):
        if value.shape is not None:
            check_shape(str(value.name), list(value.shape), source, target)
    size = theirs[0].shape[0] if theirs[0].shape else None
    fixed_size = size if isinstance(size, int) else None

    def make(folder: Path) -> None:
        model, example = load_graph(file), build.batch(fixed_size or 2)
        graph, names = model.graph, [str(each.name) for each in model.graph.outputs]
        given = _adopt_inputs(graph, sources, example, fixed_size, len(target.free_axes))
        passes.NameFixPass()(model)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            save(model, Path(scratch), scratch=True)
            found = run_once(Path(scratch), example)
            kept, pooling = match_outputs(names, [each.shape for each in found], build.module())
            outputs = [graph.outputs[index] for index in kept]
            if pooling:
                tensors = torch.from_numpy(found[kept[0]]), example["attention_mask"]
                values = outputs[0], given["attention_mask"]
                outputs = [_append(model, pooling, tensors, values, Path(scratch))]
        graph.outputs.clear()
        graph.outputs.extend(outputs)
        passes.NameFixPass()(model)
        save(model, folder)
        facts = {"exporter": None, "fixed_batch_size": fixed_size, "pooling_added": bool(pooling)}
        write_facts(folder, facts)

    return build.cached("onnx-candidate", make, of=target.variant.options["digest"])


def _inputs(graph: ir.Graph) -> list[ir.Value]:
    return [each for each in graph.inputs if not each.is_initializer()]


def _adopt_inputs(
    graph: ir.Graph, sources: list[str | None], example: Any, batch_size: int | None, free_axes: int
) -> dict[str, ir.Value]:
    """Replace the graph's inputs with the model's, which are cast to the types that it takes."""
    theirs, ours = _inputs(graph), {}
    for name, tensor in example.items():
        shape = [batch_size or BATCH, *tensor.shape[1 : tensor.dim() - free_axes]]
        shape += [f"size_{axis}" for axis in range(free_axes)]
        ours[name] = ir.val(name, ir.DataType.from_numpy(tensor.numpy().dtype), shape)
    first = next(iter(ours))
    zero = np.zeros((), example[first].numpy().dtype)
    for value, source in zip(theirs, sources, strict=True):
        graph.inputs.remove(value)
        fed = ours[source] if source else add_node(graph, "Mul", ours[first], zero)
        value.replace_all_uses_with(add_node(graph, "Cast", fed, to=int(value.dtype or 0)))
    graph.inputs.extend(ours.values())
    return ours


def _append(
    model: ir.Model, module: torch.nn.Module, tensors: Any, values: Any, scratch: Path
) -> ir.Value:
    """Append a module's nodes to a graph, where they read `values`, and return their output."""
    names, file = ["states", "mask"], scratch / "pooling.onnx"
    torch.onnx.export(
        module,
        tensors,
        str(file),
        input_names=names,
        dynamic_axes={name: {0: BATCH, 1: "tokens"} for name in names},
        opset_version=min(max(model.opset_imports[""], MIN_OPSET), MAX_OPSET),
        dynamo=False,
    )
    added, by_name = ir.load(file).graph, dict(zip(names, values, strict=True))
    for value in added.inputs:
        value.replace_all_uses_with(by_name[str(value.name)])
    output, nodes, weights = added.outputs[0], list(added), list(added.initializers.values())
    added.outputs.clear()
    added.initializers.clear()
    added.remove(nodes)
    for value in (*weights, *(each for node in nodes for each in node.outputs)):
        value.name, value.shape = f"pooling/{value.name}", None
    for weight in weights:
        model.graph.register_initializer(weight)
    model.graph.extend(nodes)
    output.name = "embedding"
    return output
