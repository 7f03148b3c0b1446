"""Moves the outliers of activations into the weights that read them, and changes no output.

All channels of an activation share one 8-bit scale, so a few large channels leave the others few
levels. Each channel is divided by a factor, and the weights that read it are multiplied by that
factor, as in SmoothQuant (Xiao et al., 2023).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from .channels import Channels, by_channel, weight_of
from .graphs import add_node, add_weight, constant, producer

# A positive factor for each channel passes through these operators unchanged.
HOMOGENEOUS = {"Relu", "LeakyRelu", "Add", "MaxPool", "AveragePool", "GlobalAveragePool"}
# The factors are a channel's peak to one of these powers, and at most this far from their median.
STRENGTHS, MAX_FACTOR = (0, 0.25, 0.5, 0.75, 1), 16

Layers = Mapping[ir.Node, Channels]


def equalize(graph: ir.Graph, layers: Layers) -> dict[ir.Node, np.ndarray]:
    """Equalize the layers' inputs, and return the factors of each layer that got any.

    The factors before a convolution go into the convolutions that made its input, at no cost. Those
    before a matrix product become one multiplication.
    """
    found: dict[ir.Node, np.ndarray] = {}
    done: set[ir.Node] = set()
    for layer in (each for each in layers if each not in done):
        value: Any = layer.inputs[0]
        writers: list[Any] = []
        if layer.op_type == "Conv":
            writers, readers = _writers_and_readers(value, layers)
        else:
            readers = [
                each for each in layers if each.inputs[0] is value and each.op_type != "Conv"
            ]
        done.update(readers)
        if not readers or any(each.attributes.get_int("transA") for each in readers):
            continue
        if ((factors := _best_factors({each: layers[each] for each in readers})) == 1).all():
            continue
        scaled = None if writers else add_node(graph, "Mul", value, 1 / factors)
        for node in writers:
            for index in (index for index, each in enumerate(node.inputs) if index and each):
                array: Any = constant(node.inputs[index])
                node.replace_input_with(index, add_weight(graph, (array.T / factors).T.copy()))
        for node in readers:
            view = by_channel(node, weight := weight_of(node).copy())
            view *= factors.reshape(len(view), 1, -1, 1)
            node.replace_input_with(1, add_weight(graph, weight))
            node.replace_input_with(0, scaled or node.inputs[0])
            found[node] = factors
    return found


def _writers_and_readers(start: ir.Value, layers: Layers) -> tuple[list[Any], list[ir.Node]]:
    """Find the layers around the tensors that must share factors, such as a residual stream's.

    Both lists are empty if anything else writes or reads one of those tensors.
    """
    tensors = [start]
    for value in tensors:
        for node in (value.producer(), *value.consumers()):
            if node and _passes_factors(node):
                tensors += [e for e in {*node.inputs, *node.outputs} if e and e not in tensors]
    writers: Any = [e.producer() for e in tensors if not _passes_factors(e.producer())]
    uses = [use for each in tensors for use in each.uses() if not _passes_factors(use.node)]
    closed = (
        all(node in layers and node.op_type == "Conv" for node in writers)
        and all(constant(e) is not None for node in writers for e in node.inputs[1:] if e)
        and len({len(weight_of(node)) for node in writers}) == 1
        and all(node in layers and node.op_type != "MatMul" and not index for node, index in uses)
        and not any(each.is_graph_output() for each in tensors)
    )
    readers = {use.node for use in uses}
    return (writers, [node for node in layers if node in readers]) if closed else ([], [])


def _passes_factors(node: ir.Node | None) -> bool:
    if node and node.op_type == "Flatten" and node.attributes.get_int("axis", 1) == 1:
        return producer(node.inputs[0], "GlobalAveragePool") is not None
    return node is not None and node.op_type in HOMOGENEOUS and len(node.outputs) == 1


def _best_factors(readers: Layers) -> np.ndarray:
    """Return the factors of the strength that leaves the least rounding noise in the outputs.

    A strength is judged with factors from one half of the examples, and ranges from all. A channel
    that only some inputs excite would otherwise be scaled up, and then clipped on other examples.
    """
    weights = {node: by_channel(node, weight_of(node)) for node in readers}
    sizes = {node: np.abs(each).max(axis=3) for node, each in weights.items()}
    gains = {node: np.square(each).sum(axis=(1, 3)).ravel() for node, each in weights.items()}
    # Each output channel has a scale of its own, so only the sizes within it count.
    shares = (e / e.max(axis=2, keepdims=True).clip(min=1e-30) for e in sizes.values())
    weight_peaks = np.max([each.max(axis=1).ravel() for each in shares], axis=0).clip(min=1e-3)
    halves = np.max([each.peaks for each in readers.values()], axis=0)

    def factors_of(peaks: np.ndarray, strength: float) -> np.ndarray:
        factors = peaks**strength / weight_peaks ** min(strength, 1 - strength)
        usual = np.median(factors[peaks > 0]) if peaks.any() else 1
        return np.where(peaks > 0, factors / usual, 1).clip(1 / MAX_FACTOR, MAX_FACTOR).astype("f")

    def noise(node: ir.Node, factors: np.ndarray) -> float:
        seen, by_group = readers[node], factors.reshape(len(sizes[node]), 1, -1)
        input_step = (seen.peaks / factors).max() / (127 if seen.is_signed else 255)
        weight_steps = (sizes[node] * by_group).max(axis=2) / 127
        variances = (seen.variances.reshape(by_group.shape) / by_group**2).sum(axis=2)
        from_weights = (weight_steps**2 * variances).sum() * weights[node].shape[3]
        return float(input_step**2 * (factors**2 * gains[node]).sum() + from_weights)

    def total_noise(strength: float) -> float:
        return sum(noise(node, factors_of(half, strength)) for node in readers for half in halves)

    return factors_of(halves.max(axis=0), min(STRENGTHS, key=total_noise))
