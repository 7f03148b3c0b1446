"""The shared ONNX export, rewritten for FP16 or INT8."""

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
from ._onnx_export import MODEL_FILE, feed

CALIBRATION_BATCH = 8
PRODUCTS = ("Conv", "Gemm", "MatMul")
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
    if _is_convolutional(model.graph):
        size = facts["fixed_batch_size"] or CALIBRATION_BATCH
        names = [each.name for each in model.graph.input]
        batches = (feed(batch, names) for batch in build.calibration(size))
        facts |= _quantize_static(model, batches, folder / MODEL_FILE)
    else:
        facts |= _quantize_dynamic(model, folder / MODEL_FILE)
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


def _is_convolutional(graph: onnx.GraphProto) -> bool:
    """Whether convolutions outnumber the other products with weights."""
    weights = {each.name for each in graph.initializer}
    kinds = [n.op_type for n in graph.node if n.op_type in PRODUCTS and n.input[1] in weights]
    return "Conv" in kinds and 2 * kinds.count("Conv") >= len(kinds)


def _weights_with_signed_inputs(graph: onnx.GraphProto) -> list[str]:
    weights = {each.name for each in graph.initializer}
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
    ]
