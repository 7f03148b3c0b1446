"""Quantize and dequantize nodes, placed where each runtime turns them into INT8 kernels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from .._quant.calibration import Observed, Setting
from .graphs import add_node, constant, producer

Edge = tuple[ir.Node, int]
# Where activations are often above this level, pairs of products pass 16 bits.
SATURATING_LEVEL = 64


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """What a runtime wants. Weights are per channel; biases, norms and softmax are never INT8.

    `outputs` is for kernels that can only write INT8; the others fuse whatever follows.
    `against_saturation` is for a CPU that adds pairs of unsigned × signed products in 16 bits:
    it says which weights the layers at risk get.
    """

    products: tuple[str, ...] = ("Conv", "MatMul", "Gemm")
    signed: bool = False
    outputs: bool = False
    against_saturation: Literal["unsigned", "7-bit"] | None = None
    scale_type: type[np.floating[Any]] = np.float32


def quantized_tensors(graph: ir.Graph, dialect: Dialect) -> set[frozenset[str]]:
    """For each layer, the names of those that need a range. Layers with the same count as one."""
    return {frozenset(map(_range_name, each)) for each in _products(graph, dialect).values()}


def quantize(
    graph: ir.Graph, dialect: Dialect, observed: Mapping[str, Observed], setting: Setting
) -> dict[str, Any]:
    products = {
        node: {edge: _range_name(edge) for edge in edges}
        for node, edges in _products(graph, dialect).items()
        if setting.spared.isdisjoint(map(_range_name, edges))
    }
    ranges = {edge: name for edges in products.values() for edge, name in edges.items()}
    grids = {
        name: _grid(*observed[name].bounds(setting.method), dialect) for name in {*ranges.values()}
    }
    rounded: dict[ir.Value | None, ir.Value] = {}
    for (node, place), name in ranges.items():
        if (value := node.inputs[place]) not in rounded:
            integers = add_node(graph, "QuantizeLinear", value, *grids[name])
            rounded[value] = add_node(graph, "DequantizeLinear", integers, *grids[name])
        node.replace_input_with(place, rounded[value])
    guarded = 0
    for node in products:
        # Signed weights are fastest, and mostly safe after a ReLU, where activations are near 0.
        scale, zero = grids[name := ranges[node, 0]]
        high = zero + observed[name].magnitude(75) / scale > SATURATING_LEVEL
        guard = dialect.against_saturation if high and not _is_depthwise(node) else None
        node.replace_input_with(1, _rounded_weight(graph, node, dialect, guard))
        guarded += bool(guard)
    if dialect.signed:
        return {}
    return {"unsigned_layers" if dialect.outputs else "seven_bit_layers": guarded}


def _products(graph: ir.Graph, dialect: Dialect) -> dict[ir.Node, list[Edge]]:
    """Each layer that multiplies by weights, with the edges that must be INT8 for it to be."""
    found = {}
    for node in graph:
        weight = constant(node.inputs[1]) if node.op_type in dialect.products else None
        if weight is None or weight.dtype != np.float32 or constant(node.inputs[0]) is not None:
            continue
        if node.op_type == "Conv":
            found[node] = [(node, 0), *_edges_after(node, dialect)]
        elif weight.ndim == 2:
            found[node] = [(node, 0)]
    return found


def _edges_after(conv: ir.Node, dialect: Dialect) -> list[Edge]:
    """A residual sum that stayed in floating point would force a conversion on either side."""
    edges = _activated_uses(conv) if dialect.outputs else []
    for add, place in conv.outputs[0].uses():
        if add.op_type != "Add" or constant(other := add.inputs[1 - place]) is not None:
            continue
        if dialect.outputs:
            edges += [(add, 1 - place), *_activated_uses(add)]
        elif place == 0 or not producer(other, "Conv"):
            edges.append((add, 1 - place))
    return edges


def _activated_uses(node: ir.Node) -> list[Edge]:
    users = node.outputs[0].consumers()
    if len(users) == 1 and users[0].op_type in ("Relu", "Clip"):
        node = users[0]
    return [(use.node, use.idx) for use in node.outputs[0].uses()]


def _range_name(edge: Edge) -> str:
    """Pooling stays in INT8 only if it has one scale on both sides."""
    value: Any = edge[0].inputs[edge[1]]
    while pool := producer(value, "MaxPool"):
        value = pool.inputs[0]
    return value.name


def _grid(low: float, high: float, dialect: Dialect) -> tuple[np.ndarray, np.ndarray]:
    """A scale and a zero point."""
    if dialect.signed:
        return _scale(max(-low, high) / 127, dialect), np.array(0, np.int8)
    scale = _scale((high - low) / 255, dialect)
    return scale, np.array(round(-low / float(scale)), np.uint8)


def _scale(step: Any, dialect: Dialect) -> np.ndarray:
    """As the runtime will hold it, so that the integers are rounded to the scale that is used."""
    least = max(float(np.finfo(dialect.scale_type).smallest_subnormal), 1e-12)
    return np.array(np.maximum(step, least).astype(dialect.scale_type), np.float32)


def _rounded_weight(
    graph: ir.Graph, node: ir.Node, dialect: Dialect, guard: str | None
) -> ir.Value:
    weight: Any = constant(node.inputs[1])
    axis = 0 if node.op_type == "Conv" or node.attributes.get_int("transB") else 1
    others = tuple(each for each in range(weight.ndim) if each != axis)
    top = 63 if guard == "7-bit" else 127
    step = np.abs(weight).max(others, keepdims=True) / top
    # A bias is kept in 32 bits at this scale, and an almost empty channel would overflow that.
    scale = _scale(np.maximum(step, step.max() * 1e-4), dialect)
    zero, kind = (128, np.uint8) if guard == "unsigned" else (0, np.int8)
    rounding = _round_windows if node.op_type == "Conv" else np.round
    integers = (rounding(weight / scale).clip(-top, top) + zero).astype(kind)
    zeros = np.full(scale.size, zero, kind)
    return add_node(graph, "DequantizeLinear", integers, scale.ravel(), zeros, axis=axis)


def _round_windows(weight: np.ndarray) -> np.ndarray:
    """Rounds so that each window of a convolution keeps its sum, moving the nearest misses.

    Neighbouring inputs are alike, so errors that cancel in a window cancel in the output too.
    """
    size = math.prod(weight.shape[2:])
    windows = weight.reshape(-1, size if size > 1 else weight.shape[1])
    lost = windows - (rounded := np.round(windows))
    owed = np.round(lost.sum(axis=1, keepdims=True))
    places = np.argsort(np.argsort(-lost * np.sign(owed), axis=1), axis=1)
    return (rounded + np.sign(owed) * (places < np.abs(owed))).reshape(weight.shape)


def _is_depthwise(conv: ir.Node) -> bool:
    """Its kernel adds in 32 bits anyway, and is ten times slower with unsigned weights."""
    groups, weight = conv.attributes.get_int("group", 1), constant(conv.inputs[1])
    return groups != 1 and weight is not None and weight.shape[:2] == (groups, 1)
