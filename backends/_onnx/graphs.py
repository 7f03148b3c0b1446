"""Stores, runs and edits ONNX graphs, including those of more than 2 GiB."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch
from onnx_ir.passes import common as passes

from photofinish.interfaces import Inputs

from .._common.artifacts import outputs_match

BATCH = "batch"
OPSET = 18
MODEL_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"
# One file holds less than 2 GiB, and the nodes need some of that.
MAX_INLINE_BYTES = 2**31 - 2**27
# What these operators do next depends on values that the host must read, so no CUDA graph can hold
# them.
HOST_SYNC_OPERATORS = {"If", "Loop", "Scan", "NonZero", "NonMaxSuppression", "Unique", "Compress"}
HOST_SYNC_OPERATORS |= {"LSTM", "GRU", "RNN"}

Run = Callable[[Inputs], Sequence[np.ndarray]]


def load(folder: Path) -> ir.Model:
    return ir.load(folder / MODEL_FILE)


def save(model: ir.Model, folder: Path, scratch: bool = False) -> None:
    """Store a graph, in one file if it fits.

    A `scratch` graph always keeps its weights apart, which is several times faster.
    """
    passes.TopologicalSortPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    weights = (each.const_value for each in model.graph.initializers.values())
    apart = scratch or sum(each.nbytes for each in weights if each is not None) > MAX_INLINE_BYTES
    if not apart:
        ir.external_data.load_to_model(model)
    ir.save(model, folder / MODEL_FILE, external_data=DATA_FILE if apart else None)


def save_if_same(model: ir.Model, source: Path, folder: Path, example: Inputs) -> bool:
    """Store a rewrite of the graph in `source` if its outputs are the same, and say if they are."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        save(model, draft := Path(name))
        same = outputs_match(partial(run_once, draft, example), partial(run_once, source, example))
        for file in draft.iterdir() if same else ():
            file.replace(folder / file.name)
    return same


def runner(folder: Path, options: ort.SessionOptions | None = None) -> Run:
    """Open the graph in `folder` on the CPU, and return a function that runs it."""
    options = options or ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin between calls would take cores from the rest of this build, and from others.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(folder / MODEL_FILE, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, feed(session, inputs))


def run_once(folder: Path, inputs: Inputs) -> Sequence[np.ndarray]:
    return runner(folder)(inputs)


def tensor_runner(source: Path, names: Sequence[str], folder: Path) -> Run:
    """Return a function that runs a graph and gives the named tensors in place of its outputs.

    `folder` must exist for as long as the function is used.
    """
    model = load(source)
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs.clear()
    for name in names:
        model.graph.outputs.append(add_node(model.graph, "Identity", values[name]))
    save(model, folder, scratch=True)
    return runner(folder)


def feed(session: ort.InferenceSession, inputs: Inputs) -> dict[str, np.ndarray]:
    """Return the arrays that the session takes.

    An export drops inputs that the model does not use.
    """
    return {each.name: inputs[each.name].cpu().numpy() for each in session.get_inputs()}


def add_node(
    graph: ir.Graph,
    op_type: str,
    *inputs: ir.Value | np.ndarray | None,
    domain: str = "",
    **attributes: Any,
) -> ir.Value:
    """Append a node and return its output.

    Arrays among the inputs become weights, and `save` sorts the nodes.
    """
    values = [add_weight(graph, each) if isinstance(each, np.ndarray) else each for each in inputs]
    graph.append(node := ir.node(op_type, values, attributes, domain=domain))
    node.outputs[0].name = f"{node.name}_output"
    return node.outputs[0]


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def add_weight(graph: ir.Graph, array: np.ndarray) -> ir.Value:
    index = len(graph.initializers)
    while (name := f"added_weight_{index}") in graph.initializers:
        index += 1
    graph.register_initializer(value := ir.val(name, const_value=ir.tensor(array, name=name)))
    return value
