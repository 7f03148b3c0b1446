"""Exports a model to ONNX once, for all the backends that start from ONNX."""

import shutil
import tempfile
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from photofinish import Build, Target
from photofinish.errors import RowFailure, is_out_of_memory, one_line, root_cause
from photofinish.interfaces import Inputs
from photofinish.loading.graph_models import holds_torchscript

from .._common.artifacts import call_on_copy, outputs_match, read_facts, write_facts
from .graphs import BATCH, MODEL_FILE, OPSET, add_node, load, run_once, save, save_if_same
from .rewrites import narrow_to_read_token
from .user_graph import tidied_graph

# The tracer takes a second where torch.export takes from ten to sixty.
EXPORTERS = ("torchscript", "dynamo")


def export(build: Build, target: Target) -> Path:
    """Return the folder of a graph for any batch size, or failing that, for this row's size.

    The target's free axes are free in both.
    """
    if build.onnx:
        return tidied_graph(build)
    size, free = target.batch_size, target.free_axes
    # Outputs of varying sizes come from a loop over the batch, which a trace unrolls.
    if not (build.fixed_batch_size or target.varying_outputs):
        folder = build.cached("onnx", lambda to: _export_dynamic(build, free, to), free=free)
        if read_facts(folder):
            return folder
    make = partial(_export_fixed, build, size, free)
    return build.cached("onnx-fixed", make, at=size, free=free)


def size_for(graph: Path, wanted: int) -> int:
    """Return the wanted batch size, or the graph's own if it takes only one."""
    return read_facts(graph)["fixed_batch_size"] or wanted


def _export_dynamic(build: Build, free: Sequence[str], folder: Path) -> None:
    """Export a graph with a free batch size, or write empty facts if no exporter manages that.

    An exporter can silently fix the batch size, so each graph is tried at another size.
    """
    module, other = build.module(), build.batch(3)

    def trial(exporter: str) -> list[object]:
        _write(module, build.batch(2), folder, exporter, free, any_batch=True)
        return list(run_once(folder, other))

    original = partial(call_on_copy, module, other)
    # A model with random outputs cannot pass a trial, so it gets a graph for each batch size.
    for exporter in EXPORTERS if outputs_match(original, original) else ():
        if outputs_match(partial(trial, exporter), original):
            return _finish(folder, other, {"exporter": exporter, "fixed_batch_size": None})
        shutil.rmtree(folder)
        folder.mkdir()
    return write_facts(folder, {})


def _export_fixed(build: Build, size: int, free: Sequence[str], folder: Path) -> None:
    errors = {}
    for exporter in EXPORTERS:
        try:
            _write(build.module(), build.batch(size), folder, exporter, free, any_batch=False)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, OSError):
                raise
            errors[exporter] = error
        else:
            facts = {"exporter": exporter, "fixed_batch_size": size}
            return _finish(folder, build.batch(size), facts)
    causes = (f"{name} exporter: {one_line(root_cause(each))}" for name, each in errors.items())
    reason = f"PyTorch cannot export the model to ONNX ({'; '.join(causes)})"
    raise RowFailure("failed", reason) from errors[EXPORTERS[-1]]


def _finish(folder: Path, example: Inputs, facts: dict[str, object]) -> None:
    model = load(folder)
    narrowed = narrow_to_read_token(model.graph)
    kept = narrowed and save_if_same(model, folder, folder, example)
    write_facts(folder, facts | {"narrowed_products": narrowed if kept else 0})


def _write(
    module: torch.nn.Module,
    example: Inputs,
    folder: Path,
    exporter: str,
    free: Sequence[str],
    any_batch: bool,
) -> None:
    dynamo = exporter == "dynamo"
    output_names = getattr(module, "output_names", ())
    if holds_torchscript(module):
        # The exporter cannot call TorchScript from Python, but it takes a module that is all
        # TorchScript.
        module = torch.jit.trace(module, tuple(example.values()), check_trace=False)
    axes = {
        name: ({0: BATCH} if any_batch else {}) | dict(enumerate(free, each.dim() - len(free)))
        for name, each in example.items()
    }
    dynamic = any_batch or bool(free)
    # Past 2 GB the tracer writes a file for each weight; `save` gathers them in one.
    with tempfile.TemporaryDirectory(dir=folder) as raw:
        torch.onnx.export(
            module,
            tuple(example.values()),
            str(Path(raw, MODEL_FILE)),
            input_names=list(example),
            opset_version=OPSET,
            dynamo=dynamo,
            dynamic_axes=axes if dynamic and not dynamo else None,
            dynamic_shapes=(tuple(axes.values()),) if dynamic and dynamo else None,
        )
        model = load(Path(raw))
        # The tracer stores equal weights once, behind Identity nodes that hide them as weights.
        passes.IdentityEliminationPass()(model)
        passes.CommonSubexpressionEliminationPass()(model)
        _name_outputs(model, output_names, example)
        save(model, folder)


def _name_outputs(model: ir.Model, wanted: Sequence[str], inputs: Collection[str]) -> None:
    """Give each output a name that no other output and no input has."""
    graph, taken = model.graph, set(inputs)
    for index, value in enumerate(list(graph.outputs)):
        name = wanted[index] if index < len(wanted) and wanted[index] else f"output_{index}"
        while name in taken:
            name = f"{name}_{index}"
        taken.add(name)
        if value.producer() is None or value in graph.outputs[:index]:
            graph.outputs[index] = alias = add_node(graph, "Identity", value)
            alias.type, alias.shape = value.type, value.shape
        graph.outputs[index].name = name
    # Rename any weight or inner tensor that has the name of an output.
    passes.NameFixPass()(model)
