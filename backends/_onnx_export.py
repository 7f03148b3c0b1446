"""One ONNX export per model, for every backend that starts from ONNX."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from photofinish import Build, Target
from photofinish.interfaces import Inputs

from ._artifacts import outputs_match, read_facts, write_facts

MODEL_FILE = "model.onnx"
BATCH = "batch"
OPSET = 18
# The tracer takes a second where torch.export takes from ten to sixty.
EXPORTERS = ("torchscript", "dynamo")


def export(build: Build, target: Target) -> Path:
    """A graph for any batch size where the model allows, and otherwise for this row's."""
    folder = build.cached("onnx", lambda to: _export_dynamic(build, to))
    if read_facts(folder):
        return folder
    size = target.batch_size
    return build.cached("onnx-fixed", lambda to: _export_fixed(build, size, to), at=size)


def feed(inputs: Inputs, names: list[str]) -> dict[str, np.ndarray]:
    """An export leaves out inputs that the model does not use."""
    return {name: inputs[name].numpy() for name in names}


def _export_dynamic(build: Build, folder: Path) -> None:
    """Exporters bake a batch size in without a word, so each graph is tried at another."""
    module, other = build.module(), build.batch(3)

    def trial(exporter: str) -> list[object]:
        _write(module, build.batch(2), folder, exporter, dynamic=True)
        session = onnxruntime.InferenceSession(
            folder / MODEL_FILE, providers=["CPUExecutionProvider"]
        )
        return session.run(None, feed(other, [each.name for each in session.get_inputs()]))

    for exporter in EXPORTERS:
        if outputs_match(partial(trial, exporter), partial(module, *other.values())):
            write_facts(folder, {"exporter": exporter, "fixed_batch_size": None})
            return
        shutil.rmtree(folder)
        folder.mkdir()
    write_facts(folder, {})


def _export_fixed(build: Build, size: int, folder: Path) -> None:
    module, example = build.module(), build.batch(size)
    exporter = EXPORTERS[0]
    try:
        _write(module, example, folder, exporter, dynamic=False)
    except RuntimeError:
        exporter = EXPORTERS[1]
        _write(module, example, folder, exporter, dynamic=False)
    write_facts(folder, {"exporter": exporter, "fixed_batch_size": size})


def _write(
    module: torch.nn.Module, example: Inputs, folder: Path, exporter: str, dynamic: bool
) -> None:
    dynamo = exporter == "dynamo"
    axes = {name: {0: BATCH} for name in example}
    torch.onnx.export(
        module,
        tuple(example.values()),
        str(folder / MODEL_FILE),
        input_names=list(example),
        opset_version=OPSET,
        dynamo=dynamo,
        dynamic_axes=axes if dynamic and not dynamo else None,
        dynamic_shapes=(tuple(axes.values()),) if dynamic and dynamo else None,
    )
