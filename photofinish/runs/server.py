"""Starts the fork server with everything that a run's workers need."""

from photofinish.processes.worker import ForkServer
from photofinish.runs import calls


def start_server(verbose: bool = False) -> ForkServer:
    return ForkServer(calls.preload(), verbose)
