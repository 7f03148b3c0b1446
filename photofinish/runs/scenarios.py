"""The measured scenarios, each found by the kind of model that it has prepared."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from photofinish.copyout import plan as copyout
from photofinish.generation import plan as generation
from photofinish.inference import plan as inference
from photofinish.inference import remedies as for_inference
from photofinish.measure.jobs import Job
from photofinish.results import Row
from photofinish.training import plan as training
from photofinish.training import remedies as for_training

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
        "photofinish.inference.reference:check_fresh_worker",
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
