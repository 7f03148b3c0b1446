"""The table of scenarios that can be estimated. A scenario that it lacks gets no preflight."""

from collections.abc import Collection
from importlib import import_module

from photofinish.errors import InputError
from photofinish.estimation.scenarios.scenario import EstimatedScenario
from photofinish.request import Destination, Request

MODULES = {
    "inference": "photofinish.estimation.scenarios.inference",
    "training": "photofinish.estimation.scenarios.training",
    "generation": "photofinish.estimation.scenarios.generation",
}


def estimated(name: str) -> EstimatedScenario:
    """Imports one scenario, since a preflight need not wait for the libraries of the others."""
    return import_module(MODULES[name]).SCENARIO


def scenario_for(request: Request, is_language_model: bool) -> EstimatedScenario:
    """Returns the scenario that estimates a model of this request."""
    asked = estimated(request.scenario)
    if is_language_model and asked.for_language_models:
        return estimated(asked.for_language_models)
    return asked


def refuse_foreign_flags(
    used: Collection[EstimatedScenario], request: Request, destination: Destination
) -> None:
    """Raises an `InputError` for any given flag that belongs to none of the `used` scenarios."""
    for other in map(estimated, MODULES):
        if other not in used and (flags := other.own_flags(request, destination)):
            raise InputError(f"{', '.join(flags)} {other.own_flags_advice}")
