"""Gives an ONNX graph the interface that a benchmark needs: tensors that begin with the batch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from photofinish.errors import InputError

# The nodes that are added here mean the same in every version of the standard operator set.
DEFAULT_OPSET = 18
QUANTIZED = re.compile("Quantize|^QLinear|Integer|NBits")


@dataclass(frozen=True, kw_only=True)
class Interface:
    """The differences between a file's inputs and outputs and those that photofinish measures.

    `outputs` names the outputs that are kept, in order, and `zipped` names those that a ZipMap
    turns into dictionaries. `batch_axes` holds the tensors whose batch axis is not their first. The
    `unbatched` inputs have no batch axis, so they get one of size 1. `constants` replace inputs.
    """

    outputs: tuple[str, ...]
    zipped: tuple[str, ...] = ()
    batch_axes: Mapping[str, int] = field(default_factory=dict)
    unbatched: tuple[str, ...] = ()
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)

    def to_file_inputs(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Convert a batch to the arrays that the unchanged file takes."""
        arrays = dict(self.constants)
        for name, array in inputs.items():
            if name in self.unbatched:
                arrays[name] = array.reshape(array.shape[1:])
            else:
                arrays[name] = np.moveaxis(array, 0, self.batch_axes.get(name, 0))
        return arrays

    def from_file_output(self, name: str, output: Any, keys: Sequence[object]) -> np.ndarray:
        """Convert an output of the unchanged file. `keys` orders the classes of a ZipMap."""
        if name in self.zipped:
            return np.array([[scores[key] for key in keys] for scores in output], np.float32)
        if name in self.batch_axes:
            return np.moveaxis(output, self.batch_axes[name], 0).copy()
        return output

    def apply_to(self, model: ir.Model) -> None:
        """Make the same conversions inside the graph. Inputs and outputs keep their names."""
        graph = model.graph
        model.opset_imports.setdefault("", DEFAULT_OPSET)
        by_name = {each.name: each for each in graph.outputs}
        graph.outputs.clear()
        graph.outputs.extend(self._output(graph, by_name[name]) for name in self.outputs)
        for value in list(graph.inputs):
            self._adapt_input(graph, value)
        graph.sort()

    def _output(self, graph: ir.Graph, value: Any) -> ir.Value:
        name = value.name
        if name in self.zipped:
            zip_map = value.producer()
            scores = _append(graph, "Identity", zip_map.inputs[0], name=name)
            scores.dtype, scores.shape = ir.DataType.FLOAT, ir.Shape([None, None])
            graph.remove(zip_map, safe=True)
            return scores
        if name not in self.batch_axes:
            return value
        order = batch_first(range(len(value.shape)), self.batch_axes[name])
        value.name = f"{name}_of_file"
        moved = _append(graph, "Transpose", value, name=name, perm=order)
        moved.type, moved.shape = value.type, ir.Shape([value.shape[axis] for axis in order])
        return moved

    def _adapt_input(self, graph: ir.Graph, value: Any) -> None:
        name, users = value.name, list(value.uses())
        inner_name = f"{name}_of_file"
        if name in self.constants:
            constant = ir.tensor(self.constants[name])
            inner = _append(graph, "Constant", name=inner_name, value=constant)
            graph.inputs.remove(value)
        elif name in self.unbatched:
            first = _append(graph, "Constant", name=f"{name}_row", value=ir.tensor(np.array(0)))
            inner = _append(graph, "Gather", value, first, name=inner_name)
            value.shape = ir.Shape([1, *value.shape])
        elif name in self.batch_axes:
            order = batch_first(range(len(value.shape)), self.batch_axes[name])
            back = np.argsort(order).tolist()
            inner = _append(graph, "Transpose", value, name=inner_name, perm=back)
            value.shape = ir.Shape([value.shape[axis] for axis in order])
        else:
            return
        for node, index in users:
            node.replace_input_with(index, inner)


def load_graph(path: Path) -> ir.Model:
    """Load a file without its external data.

    The type of a ZipMap's output is cleared, because onnx_ir cannot read it.
    """
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    zipped = {node.output[0] for node in proto.graph.node if node.op_type == "ZipMap"}
    for value in (*proto.graph.output, *proto.graph.value_info):
        if value.name in zipped:
            value.ClearField("type")
    model = ir.from_proto(proto)
    ir.external_data.set_base_dir(model.graph, path.parent)
    return model


def stored_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    """List the weights and constants of a graph and its subgraphs."""
    stored = [each.const_value for graph in model.graphs() for each in graph.initializers.values()]
    nodes = ir.traversal.RecursiveGraphIterator(model.graph)
    stored += [each.value for node in nodes for each in node.attributes.values()]
    return [each for each in stored if isinstance(each, ir.TensorProtocol)]


def data_files(path: Path, tensors: list[ir.TensorProtocol]) -> list[str]:
    """Name the files beside `path` that hold these tensors, and check that they are whole."""
    ends: dict[str, int] = {}
    for each in (each for each in tensors if isinstance(each, ir.ExternalTensor)):
        name = str(each.location)
        ends[name] = max(ends.get(name, 0), (each.offset or 0) + each.nbytes)
    for name, end in ends.items():
        file = path.parent / name
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"{path.name} reads {name}, outside its folder; export it again")
        if not file.is_file() or file.stat().st_size < end:
            raise InputError(
                f"{path.name} keeps its weights in {name}, which is "
                f"{'cut short' if file.is_file() else 'missing'}; copy that file to {file.parent}"
            )
    return list(ends)


def batch_first(sizes: Sequence[Any], axis: int) -> list[Any]:
    return [sizes[axis], *sizes[:axis], *sizes[axis + 1 :]]


def _append(
    graph: ir.Graph, op_type: str, *inputs: ir.Value, name: str, **attributes: Any
) -> ir.Value:
    graph.append(node := ir.node(op_type, inputs, attributes))
    node.outputs[0].name = name
    return node.outputs[0]
