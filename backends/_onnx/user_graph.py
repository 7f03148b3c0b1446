"""Turns a user's own ONNX file into the graph that backends start from."""

import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort

from photofinish import Build
from photofinish.loading.graph_models import OnnxFile

from .._common.artifacts import read_facts, write_facts
from .graphs import BATCH, MODEL_FILE, OPSET, load, save, save_if_same


def given_graph(build: Build) -> Path:
    """Store the file's own nodes, with the batch dimension first and under its usual name."""

    def make(folder: Path) -> None:
        file = next(each for each in build.module().modules() if isinstance(each, OnnxFile))
        with tempfile.TemporaryDirectory(dir=folder) as raw:
            file.copy_to(Path(raw, MODEL_FILE))
            model = load(Path(raw))
            for value in () if build.fixed_batch_size else model.graph.inputs:
                if not value.is_initializer() and value.shape:
                    value.shape = ir.Shape([BATCH, *value.shape[1:]])
            save(model, folder)
        write_facts(folder, {"exporter": None, "fixed_batch_size": build.fixed_batch_size})

    return build.cached("onnx-given", make)


def tidied_graph(build: Build) -> Path:
    """Store the graph with constants and batch norms folded.

    Its opset is raised to one that can quantize per channel.
    """
    source = given_graph(build)

    def make(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as name:
            _fold(source, raw := Path(name))
            model = load(raw)
            for value in [each for each in model.graph.inputs if each.is_initializer()]:
                model.graph.inputs.remove(value)
            model.ir_version = max(model.ir_version, 8)
            # The session lists every operator set that it knows, used or not.
            used = {node.domain for node in ir.traversal.RecursiveGraphIterator(model.graph)}
            for domain in model.opset_imports.keys() - used - {""}:
                del model.opset_imports[domain]
            kept = save_if_same(_at_opset(model), source, folder, build.batch(3))
        write_facts(folder, read_facts(source) if kept else {})

    folder = build.cached("onnx-tidied", make, of=source.name)
    return folder if read_facts(folder) else source


def _fold(source: Path, folder: Path) -> None:
    """Optimize a graph at ONNX Runtime's basic level.

    That level adds only standard operators, so other runtimes can read the result.
    """
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / MODEL_FILE)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "weights.data"
    )
    ort.InferenceSession(source / MODEL_FILE, options, providers=["CPUExecutionProvider"])


def _at_opset(model: ir.Model) -> ir.Model:
    """Convert a model to `OPSET` if it is older and can be converted.

    The converter takes at most 2 GB, so it sees the locations of the weights and not their values.
    """
    if model.opset_imports[""] >= OPSET:
        return model
    try:
        converted = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), OPSET))
    except (RuntimeError, onnx.version_converter.ConvertError):
        return model
    for name, value in model.graph.initializers.items():
        if name in converted.graph.initializers:
            converted.graph.initializers[name].const_value = value.const_value
    return converted
