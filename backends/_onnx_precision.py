"""The shared ONNX export, rewritten for FP16 or INT8."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from photofinish import Build
from photofinish.machine import cpu_flags

from ._artifacts import read_facts, write_facts
from ._modules import is_convolutional
from ._onnx_export import MODEL_FILE, feed

CALIBRATION_BATCH = 8
KEEPS_SIGN = ("MaxPool", "AveragePool", "GlobalAveragePool", "Flatten", "Reshape", "Identity")


def to_fp16(source: Path, folder: Path) -> None:
    """Inputs and outputs stay FP32, as for every other backend."""
    model = convert_float_to_float16(
        onnx.load(source / MODEL_FILE),
        keep_io_types=True,
        # The defaults clip constants to 1e-7..1e4, which is narrower than FP16 itself.
        min_positive_val=5.96e-8,
        max_finite_val=65504.0,
    )
    OnnxModel(model).topological_sort()
    onnx.save(model, folder / MODEL_FILE)
    write_facts(folder, read_facts(source))


def to_int8(build: Build, source: Path, folder: Path) -> None:
    """Static for convolutional models; dynamic for the rest, whose outliers ruin fixed scales."""
    model = _without_aliases(onnx.load(source / MODEL_FILE))
    facts = read_facts(source)
    if is_convolutional(build.module()):
        size = facts["fixed_batch_size"] or CALIBRATION_BATCH
        names = [each.name for each in model.graph.input]
        batches = (feed(batch, names) for batch in build.calibration(size))
        facts |= _quantize_static(model, batches, folder / MODEL_FILE)
    else:
        facts |= _quantize_dynamic(model, folder / MODEL_FILE)
    facts["quantized_share"] = _quantized_share(onnx.load(folder / MODEL_FILE).graph)
    write_facts(folder, facts)


def sums_saturate() -> bool:
    """Without VNNI, x86 adds pairs of unsigned × signed products in 16 bits."""
    flags = cpu_flags()
    return "sse2" in flags and not any(flag.endswith("vnni") for flag in flags)


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterator[dict[str, Any]]) -> None:
        self._batches = batches

    def get_next(self) -> dict[str, Any] | None:
        return next(self._batches, None)


def _quantize_static(
    model: onnx.ModelProto, batches: Iterator[dict[str, Any]], to: Path
) -> dict[str, Any]:
    """Signed weights are fastest, and safe after a ReLU, where most activations are near 0.

    Around a zero point of 128 their sums saturate, so those layers get unsigned weights.
    """
    unsigned = _weights_with_signed_inputs(model.graph) if sums_saturate() else []
    overrides = {
        name: [{"quant_type": QuantType.QUInt8, "symmetric": False, "axis": 0}] for name in unsigned
    }
    quantization.quantize_static(
        model,
        to,
        _Reader(batches),
        per_channel=True,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        # The scores themselves stay FP32: on 256 levels, close classes would tie.
        op_types_to_quantize=["Conv", "Relu", "Clip", "Add", "MaxPool", "Concat"],
        extra_options={"TensorQuantOverrides": overrides},
    )
    return {"quantization": "static", "calibration": "min-max", "unsigned_layers": len(unsigned)}


def _quantize_dynamic(model: onnx.ModelProto, to: Path) -> dict[str, Any]:
    reduce_range = sums_saturate()
    quantization.quantize_dynamic(
        model,
        to,
        op_types_to_quantize=["MatMul", "LSTM"],
        per_channel=True,
        reduce_range=reduce_range,
        weight_type=QuantType.QInt8,
    )
    return {"quantization": "dynamic", "weight_bits": 7 if reduce_range else 8}


def _without_aliases(model: onnx.ModelProto) -> onnx.ModelProto:
    """The tracer stores equal weights once, behind Identity nodes that the quantizer trips over."""
    graph = model.graph
    weights = {each.name: each for each in graph.initializer}
    for node in [n for n in graph.node if n.op_type == "Identity" and n.input[0] in weights]:
        own = graph.initializer.add()
        own.CopyFrom(weights[node.input[0]])
        own.name = node.output[0]
        graph.node.remove(node)
    return model


def _quantized_share(graph: onnx.GraphProto) -> float:
    """Of the weights that are multiplied; embedding tables are only looked up."""
    tables = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    weights = [each for each in graph.initializer if len(each.dims) > 1 and each.name not in tables]
    bytes_wide = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    quantized = sum(math.prod(each.dims) for each in weights if each.data_type in bytes_wide)
    return round(quantized / max(sum(math.prod(each.dims) for each in weights), 1), 4)


def _weights_with_signed_inputs(graph: onnx.GraphProto) -> list[str]:
    weights = {each.name: each for each in graph.initializer}
    never_negative = set()
    for node in graph.node:
        if node.op_type == "Relu" or (
            node.op_type in KEEPS_SIGN and node.input[0] in never_negative
        ):
            never_negative.add(node.output[0])
    return [
        node.input[1]
        for node in graph.node
        if node.op_type == "Conv"
        and node.input[0] not in never_negative
        and node.input[1] in weights
        and not _is_depthwise(node, weights[node.input[1]])
    ]


def _is_depthwise(conv: onnx.NodeProto, weight: onnx.TensorProto) -> bool:
    """Its kernel adds in 32 bits anyway, and is ten times slower with unsigned weights."""
    groups = next((each.i for each in conv.attribute if each.name == "group"), 1)
    return groups > 1 and list(weight.dims[:2]) == [groups, 1]
