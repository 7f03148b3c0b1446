"""Rewrites the shared ONNX export for FP16, and says which precisions a graph holds."""

from collections import Counter
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxruntime.transformers.float16 import convert_float_to_float16

from photofinish import Build
from photofinish.system.machine import cpu_flags

from .._common.artifacts import read_facts, write_facts
from .graphs import (
    MODEL_FILE,
    constant,
    producer,
    save,
)

PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM", "GRU", "RNN", "Einsum")
NAMES = {ir.DataType.FLOAT: "fp32", ir.DataType.FLOAT16: "fp16"}
# This is the first opset in which quantize and dequantize nodes take FP16.
FP16_QDQ_OPSET = 19


def fp16_graph(build: Build, source: Path) -> Path:
    """Convert a graph to FP16. Its inputs and outputs stay FP32, as for every other backend."""

    def make(folder: Path) -> None:
        model = ir.from_proto(
            convert_float_to_float16(
                _with_types(source), keep_io_types=True, disable_shape_infer=True
            )
        )
        if any(node.op_type == "QuantizeLinear" for node in model.graph):
            model.opset_imports[""] = max(model.opset_imports[""], FP16_QDQ_OPSET)
        save(model, folder)
        write_facts(folder, read_facts(source))

    return build.cached("onnx-fp16", make, of=source.name)


def sums_saturate() -> bool:
    """Return whether this CPU's INT8 sums can saturate.

    Without VNNI, x86 adds pairs of unsigned × signed products in 16 bits.
    """
    flags = cpu_flags()
    return "sse2" in flags and not any(flag.endswith("vnni") for flag in flags)


def quantized_share(graph: ir.Graph) -> float:
    """Return the share of the multiplied weights that have 8 bits.

    Embedding tables do not count, since they are only looked up. Nor do masks, or an LSTM's biases
    and scales, which follow its third input.
    """
    weights = [
        each.const_value
        for each in graph.initializers.values()
        if each.const_value is not None
        and len(each.const_value.shape) > 1
        and each.const_value.dtype != ir.DataType.BOOL
        and any(
            index < 3 and user.op_type not in ("Gather", "Add", "Expand")
            for user, index in each.uses()
        )
    ]
    quantized = sum(each.size for each in weights if each.dtype.itemsize == 1)
    return round(quantized / max(sum(each.size for each in weights), 1), 4)


def operators_by_precision(model: ir.Model) -> dict[str, dict[str, int]]:
    """Count a graph's floating-point operators by precision.

    A product is INT8 if both its factors are.
    """
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    found: dict[str, Counter[str]] = {}
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        precision = NAMES.get(node.outputs[0].dtype or ir.DataType.UNDEFINED)
        factors = node.inputs[:2] if node.op_type in PRODUCTS else ()
        if factors and all(producer(each, "DequantizeLinear") for each in factors):
            precision = "int8"
        if precision and constant(node.outputs[0]) is None:
            found.setdefault(precision, Counter())[node.op_type] += 1
    return {precision: dict(counts) for precision, counts in found.items()}


def _with_types(source: Path) -> onnx.ModelProto:
    """Load a graph with its types inferred.

    That is done before the weights are read, since inference takes at most 2 GB.
    """
    weightless = onnx.load(source / MODEL_FILE, load_external_data=False)
    model = onnx.shape_inference.infer_shapes(weightless)
    onnx.load_external_data_for_model(model, str(source))
    return model
