"""Holds an export's answers against the outputs that were measured, and against the reference."""

import math
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from photofinish.datasets.free_shapes import Example, collate
from photofinish.datasets.store import Store
from photofinish.errors import RowFailure
from photofinish.measure.clock import MIN_WARM_CALLS
from photofinish.measure.outputs import Rows, stacked
from photofinish.quality.check import ERROR_LIMITS, NOISE_FACTOR
from photofinish.quality.distances import error_from_sketch, output_error
from photofinish.results.schema import Row
from photofinish.results.stats import digits
from photofinish.scenarios.inference import reference, requests
from photofinish.scenarios.inference.specs import CHECKED_EXAMPLES, Layout, RowSpec
from photofinish.scenarios.variants import arithmetic, variant_of

EXPECTED_FILE, BATCHES_FILE, ANSWERS_FILE = "expected.pkl", "batches.pkl", "answers.pkl"
# The same artifact gives the same outputs on a CPU. On a GPU it may choose other kernels.
MAX_ERROR_ON_CPU, MAX_ERROR_ON_GPU = 0.002, 0.1
# The reference runs on the CPU, which may not hold a larger batch.
MAX_REFERENCE_BATCH = 64


def keep_expected_outputs(
    given: nn.Module,
    taken: reference.Reference,
    store: Store,
    layout: Layout,
    size: int,
    folder: Path,
) -> None:
    """Runs the model as given on the batches that will check the export."""
    if size > MAX_REFERENCE_BATCH:
        size = len(next(iter(taken.batches[0].values())))
    batches = (reference.batch_at(store, at, size, taken.float_type) for at in _starts(store, size))
    outputs = _joined(list(reference.calls(given, batches)), store, layout, size)
    (folder / EXPECTED_FILE).write_bytes(pickle.dumps(outputs))


def write_batches(spec: RowSpec) -> None:
    """Stores the row's first batches for the export's trial, in the order that it scored them."""
    store, size = spec.prepared.inputs, spec.batch_size
    shapes = variant_of(spec.variant, spec.prepared.candidates)[1].shapes
    buckets = requests.buckets_for(spec.prepared, shapes, size)
    batches = [store.read(start, size, buckets) for start in _starts(store, size)]
    spec.prepared.module_file.with_name(BATCHES_FILE).write_bytes(pickle.dumps(batches))


def verify(spec: RowSpec, row: Row, same_machine: bool) -> dict[str, Any]:
    """Gives the figures of the check, or raises a `RowFailure` if the export fails it."""
    prepared, behaviour = spec.prepared, spec.prepared.behaviour
    inputs, answers = pickle.loads(prepared.module_file.with_name(ANSWERS_FILE).read_bytes())
    _check_inputs(inputs, prepared.inputs, prepared.layout)
    outputs = _joined(answers, prepared.inputs, prepared.layout, spec.batch_size)
    variant = variant_of(spec.variant, prepared.candidates)[1]
    limit = ERROR_LIMITS[arithmetic(variant.precision, spec.device)]
    noise = NOISE_FACTOR * behaviour.noise

    from_row = math.inf
    if len(outputs) == len(row.outputs):
        from_row = max(map(error_from_sketch, outputs, row.outputs))
    # Other hardware calibrates and rounds in its own way.
    repeated = MAX_ERROR_ON_CPU if spec.device == "cpu" else MAX_ERROR_ON_GPU
    if variant.shapes == "buckets" and variant.precision != "fp32":
        # Code that is compiled again, ahead of time, rounds to 16 bits in other places.
        repeated = MAX_ERROR_ON_GPU
    cure = "restore the files and settings of that run, or run it again"
    _refuse_past(from_row, (repeated if same_machine else 2 * limit) + noise, "measured row", cure)

    from_model = None
    file = prepared.module_file.with_name(EXPECTED_FILE)
    if file.exists() and not prepared.layout.compares_answers(variant.shapes):
        count = min(CHECKED_EXAMPLES, prepared.inputs.count)
        pairs = enumerate(zip(outputs, pickle.loads(file.read_bytes()), strict=True))
        # An output of the batch as a whole depends on the batch's size, and is left out.
        errors = [
            output_error(stacked(ours), stacked(theirs), behaviour.padding.get(index))
            for index, (ours, theirs) in pairs
            if len(ours) == len(theirs) == count
        ]
        from_model = max(errors, default=math.inf)
        # At another batch size, a model that uses its batch's statistics gives other answers.
        if spec.batch_size <= MAX_REFERENCE_BATCH and not prepared.params.get("pruning"):
            most = 2 * max(limit, ERROR_LIMITS[behaviour.precision]) + noise
            _refuse_past(from_model, most, "model", "choose another variant with --backends")
    return {
        "examples": min(CHECKED_EXAMPLES, prepared.scored),
        "error_from_row": round(digits(from_row, 2), 6),
        "error_from_baseline": from_model and digits(from_model, 3),
    }


def _starts(store: Store, size: int) -> list[int]:
    """Lists the batches' first examples. As in a row, a lone batch runs first as a warm-up."""
    starts = list(range(0, min(CHECKED_EXAMPLES, store.count), size))
    return [0] * _warm_up_calls(store, size) + starts


def _warm_up_calls(store: Store, size: int) -> int:
    return max(MIN_WARM_CALLS - math.ceil(store.count / size), 0)


def _joined(batches: list[list[np.ndarray]], store: Store, layout: Layout, size: int) -> list[Rows]:
    """Joins each output's rows for the first examples, as the row's own scoring did."""
    own = [
        requests.own_outputs(batch, layout, store, start)
        for batch, start in zip(batches, _starts(store, size), strict=True)
    ]
    scored = zip(*own[_warm_up_calls(store, size) :], strict=True)
    count = min(CHECKED_EXAMPLES, store.count)
    return [[row for batch in each for row in batch][:count] for each in scored]


def _check_inputs(examples: list[Example], store: Store, layout: Layout) -> None:
    if layout.shape and layout.size:
        padded = (collate([each], layout.size, layout.shape.fill) for each in examples)
        examples = [{name: array[0] for name, array in each.items()} for each in padded]
    pairs = zip(examples, map(store.example, range(store.count)), strict=False)
    for name, array, example in ((*item, each) for each, own in pairs for item in own.items()):
        given = example.get(name, np.empty(0))
        same = given.shape == array.shape and np.allclose(given, array, 1e-5, 1e-5, equal_nan=True)
        if not same:
            raise RowFailure(
                "failed",
                f"the export's preprocessing gives another {name} than the run's, so none was "
                "written; preprocessing must not be random",
            )


def _refuse_past(error: float, limit: float, other: str, cure: str) -> None:
    if not error <= limit:
        raise RowFailure(
            "failed",
            f"the export has an output error of {error:.2g} against the {other}, past the limit "
            f"of {limit:.2g}, so none was written; {cure}",
        )
