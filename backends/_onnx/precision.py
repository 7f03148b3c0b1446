"""Rewrites the shared ONNX export for FP16 or INT8.

FP16 and dynamic INT8 use ONNX Runtime's own converter and quantizer. That quantizer transposes the
weights of Gemm nodes too, but before version 1.32 it breaks the graph in doing so, which is why
`_prepare_for_quantizer` does it first. Static INT8 is our own: `qdq.py` and `_quant/calibration.py`
say why.
"""

import dataclasses
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from photofinish import Build, Unavailable
from photofinish.interfaces import Inputs
from photofinish.system.machine import cpu_flags

from .._common.artifacts import read_facts, write_facts
from .._quant import calibration
from .export import size_for
from .graphs import (
    MAX_INLINE_BYTES,
    MODEL_FILE,
    Run,
    add_weight,
    constant,
    load,
    producer,
    save,
    tensor_runner,
)
from .qdq import Dialect, RoundedWeights, quantize, quantized_tensors

PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM", "GRU", "RNN", "Einsum")
NAMES = {ir.DataType.FLOAT: "fp32", ir.DataType.FLOAT16: "fp16"}
RANGES_FILE = "ranges.json"
# Together, these two dialects quantize every tensor that any runtime does.
CALIBRATED_DIALECTS = (Dialect(), Dialect(products=("Conv",), outputs=True))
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


def static_int8_graph(
    build: Build, source: Path, dialect: Dialect, open_graph: Callable[[Path], Run]
) -> Path:
    """Quantize a graph statically.

    Each candidate setting is run on the calibration examples through `open_graph`.
    """
    key = {"of": source.name, "calibration": build.calibration_id}
    ranges = build.cached("ranges", lambda to: _calibrate(build, source, to), **key)

    def make(folder: Path) -> None:
        known = json.loads((ranges / RANGES_FILE).read_text())
        layers = quantized_tensors(load(source).graph, dialect)
        if not layers:
            raise Unavailable("the model has no convolution or linear layer to quantize")
        names = sorted(set().union(*layers))
        observed = {name: calibration.Observed(**known[name]) for name in names}
        weights: RoundedWeights = {}

        def write(setting: calibration.Setting) -> dict[str, Any]:
            model = load(source)
            facts = quantize(model.graph, dialect, observed, setting, weights)
            save(model, folder)
            return facts | {"quantized_share": quantized_share(model.graph)}

        def simulate(setting: calibration.Setting) -> np.ndarray:
            write(setting)
            run = open_graph(folder)
            return np.concatenate([np.array(run(batch)[0]) for batch in _batches(build, source)])

        reference = np.load(ranges / "outputs.npy")
        setting, facts = calibration.choose(
            build.calibration_methods, observed, simulate, reference, layers
        )
        write_facts(folder, read_facts(source) | facts | write(setting))

    return build.cached("onnx-static", make, dialect=dialect, by=open_graph.__module__, **key)


def dynamic_int8_graph(build: Build, source: Path) -> Path:
    def make(folder: Path) -> None:
        reduce_range = sums_saturate()
        with tempfile.TemporaryDirectory(dir=folder) as raw:
            (draft := Path(raw, "draft")).mkdir()
            skipped = _prepare_for_quantizer(source, draft)
            draft_bytes = sum(file.stat().st_size for file in draft.iterdir())
            quantization.quantize_dynamic(
                draft / MODEL_FILE,
                Path(raw, MODEL_FILE),
                op_types_to_quantize=["MatMul", "LSTM"],
                nodes_to_exclude=skipped,
                per_channel=True,
                reduce_range=reduce_range,
                weight_type=quantization.QuantType.QInt8,
                use_external_data_format=draft_bytes > MAX_INLINE_BYTES,
            )
            save(model := load(Path(raw)), folder)
        facts: dict[str, Any] = {"quantization": "dynamic", "weight_bits": 7 if reduce_range else 8}
        facts["quantized_share"] = quantized_share(model.graph)
        write_facts(folder, read_facts(source) | facts)

    return build.cached("onnx-dynamic", make, of=source.name)


def _prepare_for_quantizer(source: Path, folder: Path) -> list[str]:
    """Store a graph that ONNX Runtime's quantizer handles, and return the nodes that it must skip.

    Before 1.32 the quantizer transposes a Gemm's weight in place, which breaks the weight's stored
    shape and any other node that reads it. Its scales per channel only suit a weight that is a
    matrix.
    """
    model = load(source)
    transposed: dict[ir.Value | None, ir.Value] = {}
    skipped = []
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        weight = constant(node.inputs[1]) if node.op_type in ("Gemm", "MatMul") else None
        if weight is None:
            continue
        if weight.ndim != 2:
            skipped.append(str(node.name))
        elif node.attributes.get_int("transB"):
            if node.inputs[1] not in transposed:
                transposed[node.inputs[1]] = add_weight(model.graph, weight.T)
            node.replace_input_with(1, transposed[node.inputs[1]])
            del node.attributes["transB"]
    save(model, folder, scratch=True)
    return skipped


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


def _calibrate(build: Build, source: Path, folder: Path) -> None:
    """Record the ranges and reference outputs that every runtime's INT8 graph starts from."""
    graph = load(source).graph
    layers = [each for dialect in CALIBRATED_DIALECTS for each in quantized_tensors(graph, dialect)]
    names = sorted(set().union(*layers))
    outputs: dict[int, np.ndarray] = {}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        watch = tensor_runner(source, [str(graph.outputs[0].name), *names], Path(scratch))

        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for index, batch in enumerate(_batches(build, source)):
                outputs[index], *arrays = watch(batch)
                yield from zip(names, map(torch.from_numpy, arrays), strict=True)

        observed = calibration.observe(tensors)
    (folder / RANGES_FILE).write_text(json.dumps(observed, default=dataclasses.asdict))
    np.save(folder / "outputs.npy", np.concatenate(list(outputs.values())))


def _batches(build: Build, source: Path) -> Iterator[Inputs]:
    return build.calibration(size_for(source, calibration.BATCH_SIZE))
