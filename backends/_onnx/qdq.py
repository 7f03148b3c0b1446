"""Inserts quantize and dequantize (QDQ) nodes where each runtime turns them into INT8 kernels.

ONNX Runtime's `quantize_static` also inserts such nodes. We insert our own for these reasons:

- ONNX Runtime, OpenVINO and TensorRT each need different nodes (see `Dialect`), and all three are
  built from one calibration.
- TensorRT-RTX cannot parse ONNX Runtime's default graph, because of its INT32 biases.
- On a CPU without VNNI, only the layers whose sums may saturate get unsigned or 7-bit weights.
- A convolution's weights are rounded so that each window keeps its sum, which takes a quarter off
  ResNet18's output error. On real data, each bias also makes up for the rounding of its weights.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from .._quant.calibration import Observed
from .._quant.settings import Setting
from .channels import by_channel, is_layer, layer_name, weight_of
from .graphs import add_node, add_weight, constant, producer

Edge = tuple[ir.Node, int]
# The integers, scales and zero points of weights, by their layer's output and guard.
RoundedWeights = dict[tuple[str | None, str | None], tuple[np.ndarray, ...]]
# Where activations are often above this level, the sum of two products overflows 16 bits.
SATURATING_LEVEL = 64


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The form of quantization that one runtime needs.

    Weights always have a scale per channel. Biases, norms and softmax are never INT8.

    `products` lists the operators to quantize, and `signed` makes activations symmetric INT8.
    `outputs` also quantizes a convolution's output, for kernels that can only write INT8; other
    kernels fuse whatever follows. `against_saturation` is for a CPU that adds pairs of unsigned ×
    signed products in 16 bits, and says which weights the layers at risk get.
    """

    products: tuple[str, ...] = ("Conv", "MatMul", "Gemm")
    signed: bool = False
    outputs: bool = False
    against_saturation: Literal["unsigned", "7-bit"] | None = None
    scale_type: type[np.floating[Any]] = np.float32


def quantized_tensors(graph: ir.Graph, dialect: Dialect) -> set[frozenset[str]]:
    """Return, for each layer, the names of the tensors that need a range.

    Layers that need the same tensors count as one.
    """
    return {frozenset(map(_range_name, each)) for each in _products(graph, dialect).values()}


def layer_inputs(graph: ir.Graph, dialect: Dialect) -> dict[str, str]:
    """Map the name of each layer to quantize to that of its input's range."""
    return {layer_name(node): _range_name((node, 0)) for node in _products(graph, dialect)}


def quantize(
    graph: ir.Graph,
    dialect: Dialect,
    observed: Mapping[str, Observed],
    setting: Setting,
    weights: RoundedWeights,
    means: Mapping[str, Sequence[float]],
) -> tuple[set[str], dict[str, Any]]:
    """Insert the nodes into `graph`. Return the quantized layers, and how many have a guard.

    `weights` keeps the rounded weights for the next setting that is tried on the same graph. A
    layer gets its bias corrected if `means` has the mean of each of its input's channels.
    """
    products = {
        node: {edge: _range_name(edge) for edge in edges}
        for node, edges in _products(graph, dialect).items()
        if setting.float_tensors.isdisjoint(map(_range_name, edges))
        and layer_name(node) not in setting.float_layers
    }
    ranges = {edge: name for edges in products.values() for edge, name in edges.items()}
    params = {
        name: _quantization_params(*observed[name].bounds(setting.method), dialect)
        for name in {*ranges.values()}
    }
    rounded: dict[ir.Value | None, ir.Value] = {}
    for (node, index), name in ranges.items():
        if (value := node.inputs[index]) not in rounded:
            integers = add_node(graph, "QuantizeLinear", value, *params[name])
            rounded[value] = add_node(graph, "DequantizeLinear", integers, *params[name])
        node.replace_input_with(index, rounded[value])
    guarded = 0
    for node in products:
        # Signed weights are fastest, and mostly safe after a ReLU, where activations are near 0.
        scale, zero = params[name := ranges[node, 0]]
        high = zero + observed[name].magnitude(75) / scale > SATURATING_LEVEL
        guard = dialect.against_saturation if high and not _is_depthwise(node) else None
        if (key := (node.outputs[0].name, guard)) not in weights:
            weights[key] = _rounded_weight(node, dialect, guard)
        if layer_name(node) in means:
            _correct_bias(graph, node, weights[key], np.array(means[layer_name(node)]))
        weight = add_node(graph, "DequantizeLinear", *weights[key], axis=_channel_axis(node))
        node.replace_input_with(1, weight)
        guarded += bool(guard)
    fact = "unsigned_layers" if dialect.outputs else "seven_bit_layers"
    return set(map(layer_name, products)), {} if dialect.signed else {fact: guarded}


def _correct_bias(
    graph: ir.Graph, node: ir.Node, rounded_weight: tuple[np.ndarray, ...], means: np.ndarray
) -> None:
    """Subtract from a layer's bias what the rounding of its weights adds to its mean output."""
    (integers, scales, zeros), holder, index = rounded_weight, node, 2
    if node.op_type == "MatMul":
        uses = list(node.outputs[0].uses())
        if len(uses) != 1 or uses[0].node.op_type != "Add" or node.outputs[0].is_graph_output():
            return
        holder, index = uses[0].node, 1 - uses[0].idx
    given = holder.inputs[index] if index < len(holder.inputs) else None
    bias = constant(given) if given else np.zeros(len(scales), np.float32)
    if bias is None or {node.attributes.get_float(name, 1) for name in ("alpha", "beta")} != {1}:
        return
    exact = weight_of(node)
    sums, rounded = (by_channel(node, each).sum(axis=3, dtype="f") for each in (exact, integers))
    by_output, window = (len(sums), -1, 1), exact.size // sums.size
    errors = (rounded - window * zeros.astype("f").reshape(by_output)) * scales.reshape(
        by_output
    ) - sums
    shift = (errors * means.reshape(len(sums), 1, -1)).sum(axis=2).ravel()
    holder.resize_inputs(max(len(holder.inputs), index + 1))
    holder.replace_input_with(index, add_weight(graph, (bias - shift).astype(np.float32)))


def _products(graph: ir.Graph, dialect: Dialect) -> dict[ir.Node, list[Edge]]:
    """Return each layer that multiplies by weights, with the edges that it needs in INT8."""
    return {
        node: [(node, 0), *(_edges_after(node, dialect) if node.op_type == "Conv" else ())]
        for node in graph
        if node.op_type in dialect.products and is_layer(node)
    }


def _edges_after(conv: ir.Node, dialect: Dialect) -> list[Edge]:
    """Return the edges after a convolution that must be INT8, such as those of a residual sum.

    A residual sum that stayed in floating point would force a conversion on either side.
    """
    edges = _activated_uses(conv) if dialect.outputs else []
    for add, index in conv.outputs[0].uses():
        if add.op_type != "Add" or constant(other := add.inputs[1 - index]) is not None:
            continue
        if dialect.outputs:
            edges += [(add, 1 - index), *_activated_uses(add)]
        elif index == 0 or not producer(other, "Conv"):
            edges.append((add, 1 - index))
    return edges


def _activated_uses(node: ir.Node) -> list[Edge]:
    users = node.outputs[0].consumers()
    if len(users) == 1 and users[0].op_type in ("Relu", "Clip"):
        node = users[0]
    return [(use.node, use.idx) for use in node.outputs[0].uses()]


def _range_name(edge: Edge) -> str:
    """Return the name of the tensor whose range an edge uses.

    After max pooling, that is the pooling's input: it stays in INT8 only with one scale on both
    sides.
    """
    value: Any = edge[0].inputs[edge[1]]
    while pool := producer(value, "MaxPool"):
        value = pool.inputs[0]
    return value.name


def _quantization_params(
    low: float, high: float, dialect: Dialect
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the zero point for a range."""
    if dialect.signed:
        return _scale(max(-low, high) / 127, dialect), np.array(0, np.int8)
    scale = _scale((high - low) / 255, dialect)
    return scale, np.array(round(-low / float(scale)), np.uint8)


def _scale(step: Any, dialect: Dialect) -> np.ndarray:
    """Round a scale to the runtime's type, so that the integers suit the scale that is used."""
    smallest = max(float(np.finfo(dialect.scale_type).smallest_subnormal), 1e-12)
    return np.array(np.maximum(step, smallest).astype(dialect.scale_type), np.float32)


def _channel_axis(node: ir.Node) -> int:
    return 0 if node.op_type == "Conv" or node.attributes.get_int("transB") else 1


def _rounded_weight(node: ir.Node, dialect: Dialect, guard: str | None) -> tuple[np.ndarray, ...]:
    weight = weight_of(node)
    others = tuple(each for each in range(weight.ndim) if each != _channel_axis(node))
    top = 63 if guard == "7-bit" else 127
    step = np.abs(weight).max(others, keepdims=True) / top
    # A bias is kept in 32 bits at this scale, and an almost empty channel would overflow that.
    scale = _scale(np.maximum(step, step.max() * 1e-4), dialect)
    zero, kind = (128, np.uint8) if guard == "unsigned" else (0, np.int8)
    rounding = _round_windows if node.op_type == "Conv" else np.round
    integers = (rounding(weight / scale).clip(-top, top) + zero).astype(kind)
    return integers, scale.ravel(), np.full(scale.size, zero, kind)


def _round_windows(weight: np.ndarray) -> np.ndarray:
    """Round so that each window of a convolution keeps its sum.

    The weights that are nearest to halfway are rounded the other way. Neighbouring inputs are
    alike, so errors that cancel in a window cancel in the output too.
    """
    size = math.prod(weight.shape[2:])
    windows = weight.reshape(-1, size if size > 1 else weight.shape[1])
    errors = windows - (rounded := np.round(windows))
    missing = np.round(errors.sum(axis=1, keepdims=True))
    ranks = np.argsort(np.argsort(-errors * np.sign(missing), axis=1), axis=1)
    return (rounded + np.sign(missing) * (ranks < np.abs(missing))).reshape(weight.shape)


def _is_depthwise(conv: ir.Node) -> bool:
    """Return whether a convolution is depthwise, and so needs no guard against saturation.

    Its kernel adds in 32 bits anyway, and is ten times slower with unsigned weights.
    """
    groups, weight = conv.attributes.get_int("group", 1), constant(conv.inputs[1])
    return groups != 1 and weight is not None and weight.shape[:2] == (groups, 1)
