"""Decides what the fork server imports, so that a run waits only for the libraries that it uses.

Each function runs in the server, before the workers that need its imports are forked. None may
import a user's file.
"""

import contextlib
from collections.abc import Iterable

from photofinish import registry
from photofinish.estimation import calls as estimation
from photofinish.loading import libraries
from photofinish.loading.user_files import is_function
from photofinish.measure import calls as measure
from photofinish.request import Request
from photofinish.runs import dispatch  # noqa: F401
from photofinish.scenarios.table import SCENARIOS
from photofinish.system import compiler, doctor  # noqa: F401


def for_any_run() -> None:
    if libraries.any_is_a_checkout():
        libraries.import_all()


def for_preparing(name: str, request: Request) -> None:
    SCENARIOS[request.scenario].preload()
    _for_model(name, request)


def for_rows(scenario: str, variants: Iterable[str]) -> None:
    """Imports what builds, traces and measures a prepared model's rows."""
    SCENARIOS[scenario].preload()
    measure.preload_modules()
    estimation.preload_modules(scenario)
    for variant in variants:
        if not registry.preload_variant(variant):
            libraries.import_all()
            compiler.preload()


def for_estimates(request: Request) -> None:
    estimation.preload_modules()
    for name in request.models:
        _for_model(name, request)


def everything() -> None:
    """Imports what any run could need. Set-up does this to compile the libraries' bytecode."""
    libraries.import_all()
    for scenario in SCENARIOS:
        for_rows(scenario, registry.variants())
    for entry in registry.models():
        registry.preload_model(entry.name)


def _for_model(name: str, request: Request) -> None:
    functions = (request.loss or "", *(request.optimizers or ()))
    if request.live or request.trust_remote_code or any(map(is_function, functions)):
        libraries.import_all()
    if request.live or name == SCENARIOS[request.scenario].default_model:
        return
    with contextlib.chdir(request.folder or "."):
        is_built_in = registry.preload_model(name)
    if not is_built_in:
        libraries.import_all()
