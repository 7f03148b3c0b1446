"""What the calibration examples show of a graph, as cache entries that all runtimes share."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from photofinish import Build
from photofinish.interfaces import Inputs

from .._common.artifacts import read_facts, write_facts
from .._quant.calibration import BATCH_SIZE
from .._quant.trials import Reference
from .channels import layer_name, observe_channels
from .equalize import equalize
from .export import size_for
from .graphs import load, runner, save, save_if_same

LAYERS_FILE, OUTPUTS_FILE = "layers.json", "outputs.npz"


def batches_for(build: Build, source: Path) -> list[Inputs]:
    return list(build.calibration(size_for(source, BATCH_SIZE)))


def reference_for(build: Build, source: Path, is_timed: bool) -> Reference:
    batches = batches_for(build, source)

    def make(folder: Path) -> None:
        run = runner(source)
        np.savez(folder / OUTPUTS_FILE, *[run(batch)[0] for batch in batches])

    folder = build.cached("onnx-outputs", make, of=source.name, calibration=build.calibration_id)
    return Reference(
        batches=batches,
        outputs=list(np.load(folder / OUTPUTS_FILE).values()),
        skips_padding=build.max_calibration_error is not None,
        is_timed=is_timed,
    )


def equalized_graph(build: Build, source: Path) -> Path:
    """Return an FP32 graph with the same outputs, whose channels lose less in 8 bits."""

    def make(folder: Path) -> None:
        model, batches = load(source), batches_for(build, source)
        layers = observe_channels(source, model.graph, batches, folder)
        factors = equalize(model.graph, layers)
        if not (factors and save_if_same(model, source, folder, batches[0])):
            factors = {}
            save(load(source), folder)
        described = {
            layer_name(node): {
                "work": seen.work,
                "means": (seen.means / factors.get(node, 1)).tolist(),
            }
            for node, seen in layers.items()
        }
        (folder / LAYERS_FILE).write_text(json.dumps(described))
        write_facts(folder, read_facts(source) | {"equalized_layers": len(factors)})

    return build.cached("onnx-equalized", make, of=source.name, calibration=build.calibration_id)


def by_layer(equalized: Path, key: str) -> dict[str, Any]:
    """Read each layer's `work`, or the `means` of its input's channels."""
    layers = json.loads((equalized / LAYERS_FILE).read_text())
    return {name: layer[key] for name, layer in layers.items()}
