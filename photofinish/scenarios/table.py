"""The table of scenarios. A new one needs a line here, and one in `report/views.py`."""

from importlib import import_module

from photofinish.scenarios.capacity import scenario as capacity
from photofinish.scenarios.scenario import Planner, Prepared, Scenario

MODULES = (
    "photofinish.scenarios.inference.scenario",
    "photofinish.scenarios.generation.scenario",
    "photofinish.scenarios.training.scenario",
    "photofinish.scenarios.copyout.scenario",
)
SCENARIOS: dict[str, Scenario] = {
    (scenario := import_module(name).SCENARIO).name: scenario for name in MODULES
}
SCENARIOS["capacity"] = capacity.built_on(SCENARIOS["inference"])
BY_COMMAND = {each.command: each for each in SCENARIOS.values()}


def planner_of(prepared: Prepared) -> Planner:
    return SCENARIOS[prepared.scenario].planner()
