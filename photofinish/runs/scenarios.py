"""The measured scenarios, each found by the kind of model that it has prepared."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from photofinish.measure.jobs import Job
from photofinish.results.schema import Row
from photofinish.scenarios.copyout import plan as copyout
from photofinish.scenarios.generation import plan as generation
from photofinish.scenarios.inference import plan as inference
from photofinish.scenarios.inference import remedies as for_inference
from photofinish.scenarios.training import plan as training
from photofinish.scenarios.training import remedies as for_training

Prepared = inference.Prepared | generation.Prepared | training.Prepared | copyout.Prepared


@dataclass(frozen=True)
class Scenario:
    """`trials` gives the remedies for a diagnosed job: rows of the run, or jobs to try.

    `check_in_worker` names a function that may refuse the prepared model in a fresh worker.
    """

    name: str
    plan: Callable[..., list[Job]]
    trials: Callable[..., Iterable[tuple[str, Row | Job]]] = lambda *_: ()
    check_in_worker: str | None = None
    unusable_limits: Callable[..., dict[str, str]] = lambda _: {}


SCENARIOS = {
    inference.Prepared: Scenario(
        inference.SCENARIO,
        inference.plan,
        for_inference.trials,
        "photofinish.scenarios.inference.reference:check_fresh_worker",
        inference.unusable_limits,
    ),
    generation.Prepared: Scenario(
        generation.SCENARIO, generation.plan, unusable_limits=generation.unusable_limits
    ),
    training.Prepared: Scenario(training.SCENARIO, training.plan, for_training.trials),
    copyout.Prepared: Scenario(copyout.SCENARIO, copyout.plan),
}


def scenario_of(prepared: Prepared) -> Scenario:
    return SCENARIOS[type(prepared)]
