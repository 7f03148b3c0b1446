"""Estimates of inference: one forward pass."""

import functools
import itertools

import torch
from torch import nn

from photofinish.datasets.store import preprocessed, readable
from photofinish.estimation.fake_model import FakeModel
from photofinish.estimation.scenarios.scenario import (
    FORWARD_ONLY_NAMES,
    EstimatedScenario,
    ModelToEstimate,
    Step,
    shapes_in_words,
)
from photofinish.estimation.trace import Case, Hardware, Trace
from photofinish.interfaces import Inputs
from photofinish.loading.sampling import choose
from photofinish.loading.user_files import set_import_path
from photofinish.scenarios.inference import requests
from photofinish.scenarios.inference.specs import RowSpec
from photofinish.scenarios.inference.workload import read_batch
from photofinish.scenarios.training.batches import DISTINCT_EXAMPLES
from photofinish.scenarios.training.precision import placed
from photofinish.scenarios.training.recipes import Recipe


def steps(asked: ModelToEstimate) -> list[Step]:
    """Builds the model and returns its one step, on the first examples of its data."""
    with asked.building():
        model, source, request = asked.build()
        chosen = choose(model, request, False, asked.folder, source)
        items = list(itertools.islice(readable(chosen.scored.items, {}), DISTINCT_EXAMPLES))
        arrays = preprocessed(items, chosen.model.preprocess)
    example = {name: torch.from_numpy(array) for name, array in arrays.items()}
    shapes = {name: list(array.shape[1:]) for name, array in arrays.items()}
    steps_in_words = f", {request.steps} steps" if request.steps else ""
    step = Step(
        module=model.module,
        params={"input_shapes": shapes, "case": shapes_in_words(shapes) + steps_in_words},
        trace=functools.partial(trace_step, model.module, example),
        fixed_batch_size=model.batch_size,
    )
    return [step]


def trace_row(spec: RowSpec, hardware: Hardware) -> Trace:
    """Traces a planned baseline, from the module and inputs that its run has stored."""
    set_import_path(spec.prepared.import_path)
    flat = torch.load(spec.prepared.module_file, weights_only=False, mmap=True)
    store, count = spec.prepared.inputs, min(spec.batch_size, DISTINCT_EXAMPLES)
    example = read_batch(store, 0, count)
    if store.free:
        typical = requests.timed_requests(spec.prepared, spec.batch_size)[0]
        arrays = store.take(typical[:count], [requests.size_of_batch(store, typical)])
        example = {name: torch.from_numpy(array) for name, array in arrays.items()}
    case = Case(recipe=Recipe(), batch_size=spec.batch_size, hardware=hardware)
    return trace_step(flat.model, example, case)


def trace_step(module: nn.Module, example: Inputs, case: Case) -> Trace:
    with FakeModel(module, case) as fake, fake.inferring():
        with fake.tracer.phase("transfer"):
            inputs = fake.batch(example)
        with fake.tracer.phase("forward"):
            outputs = fake.module(
                **{name: placed(each, case.recipe) for name, each in inputs.items()}
            )
        del outputs
        return fake.trace()


SCENARIO = EstimatedScenario(
    name="inference",
    steps=steps,
    trace_row=trace_row,
    precision_names=FORWARD_ONLY_NAMES,
    for_language_models="generation",
)
