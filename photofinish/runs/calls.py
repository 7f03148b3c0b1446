"""The functions of a run that the fork server and its workers carry out."""

from photofinish.processes.remote import remote
from photofinish.request import Request
from photofinish.results.schema import Machine
from photofinish.scenarios.scenario import Preparation, Prepared
from photofinish.scenarios.table import SCENARIOS


@remote
def preload() -> None:
    """Imports what every worker would otherwise import for itself."""
    from photofinish.estimation import calls as estimation
    from photofinish.measure import calls as measure
    from photofinish.runs import dispatch  # noqa: F401
    from photofinish.system import doctor  # noqa: F401

    for scenario in SCENARIOS.values():
        scenario.preload()
    measure.preload_modules()
    estimation.preload_modules()


@remote
def check(request: Request) -> tuple[list[str], list[str], Machine]:
    from photofinish.runs import dispatch

    return dispatch.check(request)


@remote
def prepare(preparation: Preparation) -> Prepared:
    from photofinish.runs import dispatch

    return dispatch.prepare(preparation)


@remote
def list_plugins() -> str:
    from photofinish.system import doctor

    return doctor.listing()


@remote
def plugin_names() -> str:
    from photofinish.system import doctor

    return doctor.names()


@remote
def diagnose_machine() -> str:
    from photofinish.system import doctor

    return doctor.diagnosis()
