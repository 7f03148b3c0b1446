"""Builds a row's artifact in one worker, and runs it in another."""

import contextlib
import inspect
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from photofinish.datasets.free_shapes import Size
from photofinish.datasets.store import Store
from photofinish.interfaces import Backend, Inputs, Shapes, Target
from photofinish.loading.modules import Flat, on_host
from photofinish.loading.user_files import set_import_path
from photofinish.measure.clock import Outputs
from photofinish.measure.jobs import Built
from photofinish.scenarios.artifacts import built_from, code_digest
from photofinish.scenarios.inference import requests
from photofinish.scenarios.inference.frozen import frozen_in_trace
from photofinish.scenarios.inference.specs import ONNX_BASELINE, Prepared, RowSpec
from photofinish.scenarios.variants import variant_of
from photofinish.storage import cache

# This file marks a cache entry that was made by tracing the model.
TRACED = "traced"


class BuildContext:
    """The `Build` that a backend is given. It remembers the cache entries that it hands out."""

    def __init__(self, prepared: Prepared, backend: Backend, shapes: Shapes = "fixed") -> None:
        self.entries: dict[Path, cache.Entry] = {}
        self.calibration_methods = methods = prepared.calibration_methods
        store = prepared.calibration
        self.calibration_id = cache.digest(store.digest, methods) if store else None
        self.max_calibration_error = prepared.max_calibration_error
        self.onnx = prepared.baseline == ONNX_BASELINE
        self.fixed_batch_size = prepared.fixed_batch_size
        self._prepared, self._shapes = prepared, shapes
        self._code = code_digest(backend.build)

    def module(self) -> torch.nn.Module:
        return torch.load(self._prepared.module_file, weights_only=False)

    def batch(self, size: int) -> Inputs:
        store, size = self._prepared.inputs, self.fixed_batch_size or size
        if not store.free:
            return read_batch(store, 0, size)
        # Each size gets another amount of padding, so a trial at another size also shows whether
        # a graph has fixed its length or dropped its mask.
        own = (each + size for each in requests.size_of_batch(store, range(size)))
        padded = store.largest if self._shapes == "fixed" else tuple(map(min, own, store.largest))
        return read_batch(store, 0, size, [padded])

    def calibration(self, batch_size: int) -> Iterator[Inputs]:
        if (store := self._prepared.calibration) is None:
            raise RuntimeError("only a variant that `calibrates` gets calibration examples")
        size = self.fixed_batch_size or batch_size
        buckets = [(self._prepared.inputs if self._shapes == "fixed" else store).largest]
        return (read_batch(store, start, size, buckets) for start in range(0, store.count, size))

    def cached(self, name: str, make: Callable[[Path], object], **key: object) -> Path:
        def watched(folder: Path) -> None:
            traces, outer = Flat.traces, self.entries
            # An entry that `make` uses is part of this one's time, and a cached run never sees it.
            self.entries = {}
            try:
                make(folder)
                if Flat.traces > traces or any((each / TRACED).exists() for each in self.entries):
                    (folder / TRACED).touch()
            finally:
                self.entries = outer

        entry = cache.entry(name, (self._prepared.artifact_key, self._code, key), watched)
        self.entries.setdefault(entry.folder, entry)
        return entry.folder


def build(spec: RowSpec) -> Built:
    torch.set_num_threads(spec.threads)
    backend, target = target_of(spec)
    build_context = BuildContext(spec.prepared, backend, target.variant.shapes)
    traces = Flat.traces
    with torch.no_grad():
        artifact = backend.build(build_context, target)
    entries = build_context.entries.values()
    traced = Flat.traces > traces or any((entry.folder / TRACED).exists() for entry in entries)
    warning, fault = _frozen(spec.prepared, build_context) if traced else (None, None)
    # Scaled images are not what preprocessing gives, so for them it stays a warning.
    fault = fault if spec.prepared.params["task"] == "tensor" else None
    return built_from(artifact, entries, [warning] if warning else [], fault)


def _frozen(prepared: Prepared, build_context: BuildContext) -> tuple[str | None, str | None]:
    """Finds what tracing this model freezes, once for all variants that trace it."""
    size = prepared.behaviour.batch_size
    repeatable = not (prepared.behaviour.noise or prepared.behaviour.keeps_state)

    @torch.no_grad()
    def make(folder: Path) -> None:
        found = frozen_in_trace(build_context.module(), build_context.batch(size), repeatable)
        (folder / "frozen.json").write_text(json.dumps(found))

    code = cache.digest_files([Path(inspect.getfile(frozen_in_trace))])
    folder = cache.entry("frozen", (prepared.artifact_key, code), make).folder
    warning, fault = json.loads((folder / "frozen.json").read_text())
    return warning, fault


@contextlib.contextmanager
def open_workload(spec: RowSpec, artifact: Path) -> Iterator["Inference"]:
    with torch.inference_mode():
        yield (VariedInference if spec.prepared.inputs.free else Inference)(spec, artifact)


class Inference:
    def __init__(self, spec: RowSpec, artifact: Path) -> None:
        backend, target = target_of(spec)
        loaded = backend.load(artifact, target)
        self.ran = {"precision": target.variant.precision, **spec.prepared.facts, **loaded.ran}
        self.scored_batches = math.ceil(spec.prepared.inputs.count / spec.batch_size)
        self._function = loaded.function
        self._cell = spec
        self._buckets = requests.buckets_for(spec.prepared, target.variant.shapes, spec.batch_size)
        self._device = target.device
        self._transfers = spec.include_transfers and target.device.type != "cpu"
        self._place = torch.device("cpu") if self._transfers else self._device
        self._staged: Iterator[tuple[int, Inputs]] = iter(())
        self._index = 0
        self._outputs: Sequence[torch.Tensor] = ()

    def stage(self, batches: Iterable[int]) -> None:
        # What was staged goes first, so that the peak holds one batch and never two.
        self._staged, self._outputs = iter(()), ()
        store, size = self._cell.prepared.inputs, self._cell.batch_size
        read = ((i, read_batch(store, i * size, size, self._buckets)) for i in batches)
        self._staged = itertools.cycle([(i, _moved(batch, self._place)) for i, batch in read])

    def step(self) -> None:
        self._index, inputs = next(self._staged)
        if self._transfers:
            self._outputs = [each.cpu() for each in self._function(_moved(inputs, self._device))]
        else:
            self._outputs = self._function(inputs)

    def wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def outputs(self) -> Outputs:
        size = self._cell.batch_size
        real = self._cell.prepared.inputs.count - self._index * size
        if self._outputs and (shape := tuple(self._outputs[0].shape))[:1] != (size,):
            raise ValueError(
                f"the first output has shape {shape}; it must begin with the batch size"
            )
        prepared, arrays = self._cell.prepared, [on_host(e, size, real) for e in self._outputs]
        return requests.own_outputs(arrays, prepared.layout, prepared.inputs, self._index * size)


class VariedInference(Inference):
    """Inference on examples that keep their own sizes."""

    def __init__(self, spec: RowSpec, artifact: Path) -> None:
        super().__init__(spec, artifact)
        self.largest_batch = requests.largest_batch(spec.prepared.inputs, spec.batch_size)
        self._requests: list[tuple[int, Inputs]] = []

    def stage_requests(self, count: int | None = None) -> None:
        prepared = self._cell.prepared
        chosen = requests.timed_requests(prepared, self._cell.batch_size)[:count]
        batches = (_tensors(prepared.inputs.take(each, self._buckets)) for each in chosen)
        self._requests = [(0, _moved(batch, self._place)) for batch in batches]
        self.seek(0)

    def seek(self, request: int) -> None:
        first = request % len(self._requests)
        self._staged = itertools.cycle(self._requests[first:] + self._requests[:first])


def target_of(spec: RowSpec) -> tuple[Backend, Target]:
    prepared, store = spec.prepared, spec.prepared.inputs
    set_import_path(prepared.import_path)
    backend, variant = variant_of(spec.variant, prepared.candidates)
    device = torch.device(spec.device)
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)
    buckets = requests.buckets_for(prepared, variant.shapes, spec.batch_size)
    examples: list[Inputs] = []
    if variant.shapes == "buckets" and buckets:
        smallest = [min(range(store.count), key=store.sizes.__getitem__)] * spec.batch_size
        examples = [_moved(_tensors(store.take(smallest, [each])), device) for each in buckets]
    return backend, Target(
        variant=variant,
        device=device,
        batch_size=spec.batch_size,
        threads=spec.threads,
        example=_moved(read_batch(store, 0, spec.batch_size, buckets[-1:]), device),
        free_axes=store.free.axes if store.free and variant.shapes != "fixed" else (),
        buckets=examples,
        varying_outputs=prepared.layout.counted,
    )


def read_batch(store: Store, start: int, size: int, buckets: Sequence[Size] = ()) -> Inputs:
    return _tensors(store.read(start, size, buckets))


def _tensors(arrays: Mapping[str, np.ndarray]) -> Inputs:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _moved(inputs: Inputs, device: torch.device) -> Inputs:
    return {name: tensor.to(device) for name, tensor in inputs.items()}
