"""Estimates of training: one step of the same `Trainer` that is measured."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor, nn

from photofinish.estimation.fake_gpu import META
from photofinish.estimation.fake_model import FakeModel
from photofinish.estimation.scenarios.scenario import (
    EstimatedScenario,
    ModelToEstimate,
    Step,
    shapes_in_words,
)
from photofinish.estimation.sharding import on_one_rank
from photofinish.estimation.trace import Case, Hardware, Trace
from photofinish.estimation.values import tensors_of
from photofinish.loading.language_models import source_of
from photofinish.request import Destination, Request
from photofinish.scenarios.training import objective, training_setup
from photofinish.scenarios.training.batches import DISTINCT_EXAMPLES
from photofinish.scenarios.training.prepare import language_setup, stored
from photofinish.scenarios.training.specs import RowSpec
from photofinish.scenarios.training.step import Trainer
from photofinish.scenarios.training.training_setup import TrainingSetup

OWN_OPTIONS = ("optimizers", "loss", "learning_rate", "fused", "checkpointing", "epoch_samples")


def steps(asked: ModelToEstimate) -> list[Step]:
    """Builds the model and returns a step for each optimizer."""
    name, request, fixed_batch_size = asked.name, asked.request, None
    if asked.language:
        module, setup = language_setup(name, source_of(asked.language, request), request)
    else:
        with asked.building():
            model, source, request = asked.build()
            setup = training_setup.for_model(name, model, source, request, asked.folder)
        module, fixed_batch_size = model.module, model.batch_size
    training_setup.check_learns(name, module)
    setups = [setup]
    for given in (request.optimizers or ())[1:]:
        make = objective.optimizer_for(given, request.learning_rate)
        facts = setup.facts | {"optimizer": objective.title(given)}
        setups.append(replace(setup, optimizer=make, facts=facts))

    def step(each: TrainingSetup) -> Step:
        params = {key: each.facts[key] for key in ("input_shapes", "optimizer", "loss")}
        if samples := each.facts.get("epoch_samples"):
            params["epoch_samples"] = samples
        case = f"{shapes_in_words(params['input_shapes'])}, {params['optimizer']}"
        return Step(
            module=module,
            params=params | {"case": case},
            trace=functools.partial(trace_step, module, each),
            fixed_batch_size=fixed_batch_size,
        )

    return [step(each) for each in setups]


def trace_row(spec: RowSpec, hardware: Hardware) -> Trace:
    """Traces a planned row's eager step, and keeps the allocations of one of its ranks."""
    case = Case(recipe=spec.recipe.alone, batch_size=spec.batch_size, hardware=hardware)
    trace = trace_step(*stored(spec.prepared, spec.recipe, META), case)
    return replace(trace, blocks=on_one_rank(trace, spec.recipe.strategy, spec.recipe.processes))


def trace_step(module: nn.Module, setup: TrainingSetup, case: Case) -> Trace:
    example = setup.data.first(min(case.batch_size, DISTINCT_EXAMPLES))
    with FakeModel(module, case) as fake:
        tracer = fake.tracer
        if isinstance(setup.loss, nn.Module):
            setup = replace(setup, loss=fake.fake_copy(setup.loss))
        trainer = Trainer(fake.module, setup, case.recipe, tracer.device)

        @contextlib.contextmanager
        def phase(name: str) -> Iterator[None]:
            with tracer.phase(name):
                yield
            for owner, weight in fake.weights() if name == "backward" else ():
                if weight.grad is not None:
                    tracer.label(weight.grad, "gradients", owner)

        trainer.step(map(fake.batch, [example]), phase)
        for owner, weight in fake.weights():
            for state in trainer.optimizer.state.get(weight, {}).values():
                if isinstance(state, Tensor):
                    tracer.label(state, "optimizer", owner)
        # Only the first step fills the optimizer's state with zeros.
        tracer.operators[:] = [
            each
            for each in tracer.operators
            if each.phase != "optimizer" or "zeros" not in each.name
        ]
        example_bytes = sum(each.nbytes // len(each) for each in tensors_of(example))
        transfer_bytes = case.batch_size * example_bytes
        return replace(fake.trace(), steps_overlap=True, transfer_bytes=transfer_bytes)


def own_flags(request: Request, destination: Destination) -> list[str]:
    flags = request.flags_among(OWN_OPTIONS)
    if destination.world_sizes != (1,):
        flags.append("--world-sizes")
    if destination.price_per_hour:
        flags.append("--price-per-hour")
    return flags


SCENARIO = EstimatedScenario(
    name="training",
    steps=steps,
    trace_row=trace_row,
    precision_names={},
    own_flags=own_flags,
    own_flags_advice="is for training; add --train",
)
