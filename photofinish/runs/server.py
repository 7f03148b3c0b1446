"""Starts the fork server, and has it import what each step of a run needs."""

from photofinish.processes.worker import ForkServer
from photofinish.request import Request
from photofinish.runs import calls
from photofinish.scenarios.scenario import Preparation, Prepared
from photofinish.scenarios.table import SCENARIOS


def start_server(verbose: bool = False) -> ForkServer:
    return ForkServer(calls.preload(), verbose)


def load_for_preparing(preparation: Preparation, server: ForkServer) -> None:
    server.load(calls.preload_for_preparing(preparation.name, preparation.request))


def load_for_rows(prepared: Prepared, server: ForkServer) -> None:
    """Sends only names, since unpickling the prepared model could import a user's file."""
    planned = SCENARIOS[prepared.scenario].planned_variants(prepared)
    variants = [each.variant for each in planned if not each.unavailable]
    server.load(calls.preload_for_rows(prepared.scenario, variants))


def load_for_estimates(request: Request, server: ForkServer) -> None:
    server.load(calls.preload_for_estimates(request))
