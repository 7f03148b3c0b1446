"""Quantizes a graph with scales that calibration fixes. `qdq.py` says why this is our own code."""

import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from photofinish import Build, Unavailable

from .._common.artifacts import read_facts, write_facts
from .._quant import calibration
from .._quant.settings import Quantizer, Setting, choose
from .._quant.trials import Trial
from .calibrated import batches_for, by_layer, equalized_graph, reference_for
from .graphs import Run, load, save, tensor_runner
from .precision import quantized_share
from .qdq import Dialect, RoundedWeights, layer_inputs, quantize, quantized_tensors

RANGES_FILE = "ranges.json"
# Together, these two dialects quantize every tensor that any runtime does.
CALIBRATED_DIALECTS = (Dialect(), Dialect(products=("Conv",), outputs=True))


def static_int8_graph(
    build: Build, original: Path, dialect: Dialect, open_graph: Callable[[Path], Run]
) -> Path:
    """Quantize a graph. Each setting that is tried runs through `open_graph`."""
    searches = build.max_calibration_error is not None
    source = equalized_graph(build, original) if searches else original
    key = {"of": source.name, "calibration": build.calibration_id}
    ranges = build.cached("ranges", lambda to: _calibrate(build, source, to), **key)

    def make(folder: Path) -> None:
        known, graph = json.loads((ranges / RANGES_FILE).read_text()), load(source).graph
        needs, inputs = quantized_tensors(graph, dialect), layer_inputs(graph, dialect)
        if not needs:
            raise Unavailable("the model has no convolution or linear layer to quantize")
        observed = {
            name: calibration.Observed(**known[name]) for name in sorted(set().union(*needs))
        }
        work, means = (by_layer(source, each) if searches else {} for each in ("work", "means"))
        # Signed activations are for a GPU, whose kernels are only simulated here.
        reference = reference_for(build, original, is_timed=searches and not dialect.signed)
        weights: RoundedWeights = {}

        def write(setting: Setting, to: Path) -> tuple[list[str], dict[str, Any]]:
            model = load(source)
            quantized, facts = quantize(model.graph, dialect, observed, setting, weights, means)
            save(model, to, scratch=to != folder)
            facts["quantized_share"] = quantized_share(model.graph)
            return [name for name in inputs if name not in quantized], facts

        def run(setting: Setting, count: int | None) -> Trial:
            with tempfile.TemporaryDirectory(dir=folder) as draft:
                floating, _ = write(setting, Path(draft))
                opened = open_graph(Path(draft))
                return reference.trial(lambda batch: opened(batch)[0], floating, count)

        quantizer = Quantizer(
            inputs=observed,
            needs=needs,
            work={name: amount for name, amount in work.items() if name in inputs},
            run=run,
            # ONNX Runtime quantizes the weights of any layer whose input and output are INT8.
            float_inputs=inputs if dialect.outputs else None,
        )
        setting, facts = choose(build, quantizer, build.calibration_methods)
        write_facts(folder, read_facts(source) | facts | write(setting, folder)[1])

    limit = build.max_calibration_error
    return build.cached(
        "onnx-static", make, dialect=dialect, by=open_graph.__module__, limit=limit, **key
    )


def _calibrate(build: Build, source: Path, folder: Path) -> None:
    """Record the ranges that every runtime's INT8 graph starts from."""
    graph = load(source).graph
    layers = [each for dialect in CALIBRATED_DIALECTS for each in quantized_tensors(graph, dialect)]
    names = sorted(set().union(*layers))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        watch = tensor_runner(source, [str(graph.outputs[0].name), *names], Path(scratch))

        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for batch in batches_for(build, source):
                yield from zip(names, map(torch.from_numpy, watch(batch)[1:]), strict=True)

        observed = calibration.observe(tensors)
    (folder / RANGES_FILE).write_text(json.dumps(observed, default=dataclasses.asdict))
