"""Finds a graph's layers, and observes each channel of their inputs on the calibration examples."""

import math
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from photofinish import Unavailable
from photofinish.interfaces import Inputs

from .graphs import constant, tensor_runner


@dataclass(frozen=True, kw_only=True)
class Channels:
    """A layer's input, channel by channel, and the layer's multiply-adds for an example.

    `peaks` has the largest magnitudes in each of two halves of the examples.
    """

    peaks: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    is_signed: bool
    work: float


def is_layer(node: ir.Node) -> bool:
    """Return whether a node multiplies an activation by FP32 weights."""
    weight = constant(node.inputs[1]) if node.op_type in ("Conv", "MatMul", "Gemm") else None
    if weight is None or weight.dtype != np.float32 or constant(node.inputs[0]) is not None:
        return False
    return node.op_type == "Conv" or weight.ndim == 2


def layer_name(node: ir.Node) -> str:
    return str(node.outputs[0].name).removesuffix("_output_0")


def weight_of(node: ir.Node) -> Any:
    return constant(node.inputs[1])


def by_channel(node: ir.Node, weight: np.ndarray) -> np.ndarray:
    """View a layer's weight as [groups, outputs of a group, inputs of a group, window]."""
    if node.op_type == "Conv":
        groups = node.attributes.get_int("group", 1)
        return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return (weight if node.attributes.get_int("transB") else weight.T)[None, :, :, None]


def observe_channels(
    source: Path, graph: ir.Graph, batches: Iterable[Inputs], folder: Path
) -> dict[ir.Node, Channels]:
    """Run the graph that is stored in `source`, with `folder` for scratch files."""
    seen: dict[ir.Node, list[Any]] = {node: [] for node in graph if is_layer(node)}
    inputs: Any = {node: node.inputs[0] for node in seen}
    names = list({each.name: None for each in inputs.values()})
    if not seen:
        return {}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        watch = tensor_runner(source, names, Path(scratch))
        for batch in batches:
            arrays = dict(zip(names, watch(batch), strict=True))
            for node, own in seen.items():
                own.append(_summary(node, torch.from_numpy(arrays[inputs[node].name]), batch))
    return {node: _merged(node, own) for node, own in seen.items()}


def _summary(node: ir.Node, tensor: torch.Tensor, batch: Inputs) -> tuple[Any, ...]:
    axis = 1 if node.op_type == "Conv" else 0 if node.attributes.get_int("transA") else -1
    rows = tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])
    halves = [half.abs().amax(0) for half in rows.chunk(2)]
    peaks = torch.stack([halves[0], halves[-1]])
    positions = len(rows) / len(next(iter(batch.values())))
    return peaks, rows.mean(0), rows.square().mean(0), rows.min(), torch.tensor(positions)


def _merged(node: ir.Node, summaries: list[Any]) -> Channels:
    peaks, means, squares, lows, positions = map(np.stack, zip(*summaries, strict=True))
    if not np.isfinite(peaks).all():
        raise Unavailable(
            f"the input of {layer_name(node)} is not finite on the calibration examples"
        )
    strides = math.prod(node.attributes.get_ints("strides", ()))
    return Channels(
        peaks=peaks.max(axis=0),
        means=means.mean(axis=0),
        variances=(squares.mean(axis=0) - means.mean(axis=0) ** 2).clip(min=0),
        is_signed=bool(lows.min() < 0),
        work=float(positions.mean()) * weight_of(node).size / strides,
    )
