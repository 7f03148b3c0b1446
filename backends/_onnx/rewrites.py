"""Rewrites of a transformer's graph that leave its outputs as they are. Callers check that."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from photofinish.interfaces import Inputs

from .graphs import add_node, constant, load, producer, save_if_same, tensor_runner

TOKEN_WISE = {"Add", "Sub", "Mul", "Div", "Pow", "Erf", "Tanh", "Sigmoid", "Relu", "Gelu"}
TOKEN_WISE |= {"LayerNormalization", "MatMul"}
SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
# This value hides a score as well as minus infinity does, but fits FP16 and never makes a NaN.
MASKED = np.array(-3e4, np.float32)


def narrow_to_read_token(graph: ir.Graph) -> int:
    """Compute only the token that a classifier reads, in the layers after its last attention.

    Return the number of matrix products that shrink.
    """
    narrowed = 0
    for read in [node for node in graph if node.op_type == "Gather"]:
        index = constant(read.inputs[1])
        if index is None or index.ndim or read.attributes.get_int("axis") != 1:
            continue
        tail = {read: None}
        for node in reversed(graph):
            users = node.outputs[0].consumers()
            only_feeds_tail = users and all(user in tail for user in users)
            if only_feeds_tail and _is_token_wise(node) and not node.outputs[0].is_graph_output():
                tail[node] = None
        if products := sum(node.op_type == "MatMul" for node in tail):
            narrowed += products
            _read_first(graph, read, list(tail)[1:])
    return narrowed


def _is_token_wise(node: ir.Node) -> bool:
    return node.op_type in TOKEN_WISE and (
        node.op_type != "MatMul" or constant(node.inputs[1]) is not None
    )


def _read_first(graph: ir.Graph, read: ir.Node, nodes: list[ir.Node]) -> None:
    for node in nodes:
        node.outputs[0].shape = None
        for index, value in enumerate(node.inputs):
            if value is not None and constant(value) is None and value.producer() not in nodes:
                token = add_node(graph, "Gather", value, read.inputs[1], axis=1)
                node.replace_input_with(index, token)
    read.op_type = "Identity"
    read.attributes.clear()
    read.resize_inputs(1)


@dataclass(frozen=True)
class _Attention:
    """The parts of softmax(query × keys × factors + mask) × values, with the keys transposed."""

    query: Any
    keys: Any
    values: Any
    mask: Any
    factors: list[Any]
    result: ir.Value

    @property
    def parts(self) -> list[ir.Value]:
        found = [self.query, self.keys, self.values, self.mask, *self.factors]
        return [each for each in found if each is not None]


def fuse_attention(source: Path, folder: Path, example: Inputs) -> int:
    """Store the graph with ONNX Runtime's attention operator, and return how many were fused.

    ONNX Runtime fuses GELU and layer norm by itself, but misses attention as PyTorch exports it.
    """
    model = load(source)
    found = [each for node in model.graph if (each := _attention_around(node))]
    if not found:
        return 0
    names = list({str(part.name) for each in found for part in each.parts})
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        seen = dict(zip(names, tensor_runner(source, names, Path(scratch))(example), strict=True))
    fused = sum(_fuse(model.graph, each, seen) for each in reversed(found))
    model.opset_imports["com.microsoft"] = 1
    return fused if fused and save_if_same(model, source, folder, example) else 0


def _attention_around(softmax: ir.Node) -> _Attention | None:
    if softmax.op_type != "Softmax" or softmax.attributes.get_int("axis") not in (None, -1, 3):
        return None
    weights = softmax.outputs[0]
    # A Where turns the NaN of a wholly masked row into zero.
    weights = next((n.outputs[0] for n in weights.consumers() if n.op_type == "Where"), weights)
    if [(use.node.op_type, use.idx) for use in weights.uses()] != [("MatMul", 0)]:
        return None
    (mix,) = weights.consumers()
    masking = producer(softmax.inputs[0], "Add")
    scores, mask = masking.inputs if masking else (softmax.inputs[0], None)
    factors: list[Any] = []

    def unscaled(value: ir.Value | None) -> ir.Value | None:
        if scaling := producer(value, "Mul"):
            value, factor = scaling.inputs
            factors.append(factor)
        return value

    if (product := producer(unscaled(scores), "MatMul")) is None:
        return None
    query, keys = map(unscaled, product.inputs)
    return _Attention(query, keys, mix.inputs[1], mask, factors, mix.outputs[0])


def _fuse(graph: ir.Graph, found: _Attention, seen: Mapping[str, np.ndarray]) -> bool:
    """Replace one attention with `MultiHeadAttention`, and return whether its shapes allowed that.

    The transposes that are added here cancel against the model's own when a session opens.
    """
    query, keys, values = (seen[each.name] for each in (found.query, found.keys, found.values))
    factors = [seen[each.name] for each in found.factors]
    by_head = all(each.ndim == 4 and each.shape[:2] == query.shape[:2] for each in (keys, values))
    if query.ndim != 4 or not by_head or any(each.size != 1 for each in factors):
        return False

    def by_token(value: ir.Value, order: list[int]) -> ir.Value:
        moved = add_node(graph, "Transpose", value, perm=order)
        return add_node(graph, "Reshape", moved, np.array([0, 0, -1]))

    mask = None
    if found.mask is not None:
        # The numbers of tokens are read from the tensors, since a graph's length may be free.
        tokens = (
            add_node(graph, "Shape", value, start=axis, end=axis + 1)
            for value, axis in ((found.query, 2), (found.keys, 3))
        )
        whole = add_node(graph, "Concat", np.array([1, 1]), *tokens, axis=0)
        mask = add_node(graph, "Expand", add_node(graph, "Clip", found.mask, MASKED), whole)
    mixed = add_node(
        graph,
        "MultiHeadAttention",
        by_token(found.query, SWAP_HEADS_AND_TOKENS),
        by_token(found.keys, [0, 3, 1, 2]),
        by_token(found.values, SWAP_HEADS_AND_TOKENS),
        *(None, None, mask),
        domain="com.microsoft",
        num_heads=query.shape[1],
        scale=float(np.prod([each.item() for each in factors])),
    )
    # ONNX cannot infer a type through an operator that it does not know.
    mixed.dtype = ir.DataType.FLOAT
    split = add_node(graph, "Reshape", mixed, np.array([0, 0, query.shape[1], values.shape[3]]))
    result = add_node(graph, "Transpose", split, perm=SWAP_HEADS_AND_TOKENS)
    found.result.replace_all_uses_with(result, replace_graph_outputs=True)
    if result.is_graph_output():
        result.name, found.result.name = found.result.name, result.name
    return True
