"""Quantizes a graph's linear layers with scales that are found anew in every call.

This uses ONNX Runtime's own quantizer. It transposes the weights of Gemm nodes too, but before
version 1.32 it breaks the graph in doing so, which is why `_prepare_for_quantizer` does it first.
"""

import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnxruntime import quantization

from photofinish import Build

from .._common.artifacts import read_facts, write_facts
from .._quant.float_layers import Step, search
from .._quant.trials import Trial
from .calibrated import by_layer, equalized_graph, reference_for
from .channels import is_layer, layer_name
from .graphs import MAX_INLINE_BYTES, MODEL_FILE, add_node, add_weight, constant, load, runner, save
from .precision import quantized_share, sums_saturate


def dynamic_int8_graph(build: Build, source: Path) -> Path:
    """Quantize every layer. If that passes the build's limit, equalize, and then quantize fewer."""
    if (max_error := build.max_calibration_error) is None:
        return _fully_quantized(build, source)

    def make(folder: Path) -> None:
        reference = reference_for(build, source, is_timed=True)

        def run(graph: Path, floating: Collection[str] = (), count: int | None = None) -> Trial:
            with tempfile.TemporaryDirectory(dir=folder) as draft:
                save(_quantized(build, graph, floating), Path(draft), scratch=True)
                opened = runner(Path(draft))
                names = [name for name in work if name in floating]
                return reference.trial(lambda batch: opened(batch)[0], names, count)

        work: dict[str, float] = {}
        graphs = {Step("all in 8 bits", plain := run(source)): source}
        if plain.error > max_error:
            equalized = equalized_graph(build, source)
            graphs[Step("channels equalized", run(equalized))] = equalized
            nodes = load(source).graph
            linear = {
                layer_name(each) for each in nodes if is_layer(each) and each.op_type != "Conv"
            }
            work = {k: v for k, v in by_layer(equalized, "work").items() if k in linear}
        best = graphs[min(graphs, key=lambda step: step.trial.error)]
        step, facts = search(work, lambda *own: run(best, *own), list(graphs), max_error)
        best = graphs.get(step, best)
        save(model := _quantized(build, best, step.trial.float_layers), folder)
        facts["quantized_share"] = quantized_share(model.graph)
        write_facts(folder, read_facts(_fully_quantized(build, best)) | facts)

    key = {"of": source.name, "calibration": build.calibration_id, "limit": max_error}
    return build.cached("onnx-dynamic-search", make, **key)


def _quantized(build: Build, source: Path, floating: Collection[str]) -> ir.Model:
    """Return the fully quantized graph, with the layers in `floating` put back as they were."""
    model = load(_fully_quantized(build, source))
    if not floating:
        return model
    graph, values = model.graph, dict(ir.convenience.create_value_mapping(model.graph))
    for layer in load(source).graph:
        if not (is_layer(layer) and layer_name(layer) in floating):
            continue
        inputs = (
            e and (values[str(e.name)] if constant(e) is None else constant(e))
            for e in layer.inputs
        )
        attributes = {name: each.value for name, each in layer.attributes.items()}
        exact = add_node(graph, layer.op_type, *inputs, **attributes)
        rounded = values[name := str(layer.outputs[0].name)]
        exact.type, exact.shape = rounded.type, rounded.shape
        rounded.replace_all_uses_with(exact, replace_graph_outputs=True)
        rounded.name, exact.name, values[name] = exact.name, name, exact
    return model


def _fully_quantized(build: Build, source: Path) -> Path:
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
