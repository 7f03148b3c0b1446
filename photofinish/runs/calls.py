"""The functions of a run that the fork server and its workers carry out."""

from photofinish.processes.remote import remote
from photofinish.request import Request
from photofinish.results.schema import Machine
from photofinish.scenarios.scenario import Preparation, Prepared


@remote
def preload() -> None:
    from photofinish.runs import imports

    imports.for_any_run()


@remote
def preload_for_preparing(name: str, request: Request) -> None:
    from photofinish.runs import imports

    imports.for_preparing(name, request)


@remote
def preload_for_rows(scenario: str, variants: list[str]) -> None:
    from photofinish.runs import imports

    imports.for_rows(scenario, variants)


@remote
def preload_for_estimates(request: Request) -> None:
    from photofinish.runs import imports

    imports.for_estimates(request)


@remote
def preload_everything() -> None:
    from photofinish.runs import imports

    imports.everything()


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
