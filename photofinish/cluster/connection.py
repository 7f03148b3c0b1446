"""Joins a Ray cluster, or starts one on this machine."""

import contextlib
import importlib.util
import logging
import os
import re
import secrets
import site
import socket
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from photofinish.errors import InputError, one_line
from photofinish.storage import cache
from photofinish.storage.paths import home_for_libraries
from photofinish.system.packages import install_extra

# Variables that choose what is measured, and so must be the same on every node.
FORWARDED = ("PRETRAINED_MODEL_NAME",)
ANSWER_S = 10.0


@contextlib.contextmanager
def connected(address: str, verbose: bool) -> Iterator[dict[str, str]]:
    """Connects to Ray, and yields the environment variables that agents need."""
    if not importlib.util.find_spec("ray"):
        raise InputError(f"--ray needs Ray; {install_extra('ray')}")
    address = "local" if address.lower() == "local" else address
    environment = {name: os.environ[name] for name in FORWARDED if name in os.environ}
    options = {
        "log_to_driver": verbose,
        "logging_level": logging.INFO if verbose else logging.ERROR,
    }
    with contextlib.ExitStack() as stack:
        if address == "local":
            environment["HOME"], options["include_dashboard"] = str(home_for_libraries()), False
            home = stack.enter_context(cache.scratch())
        with kept_to_this_machine(home) if address == "local" else contextlib.nullcontext():
            import ray

            try:
                _knock(address)
                ray.init(address, **options)
            except Exception as error:
                raise InputError(
                    f"cannot use Ray at {address} ({one_line(error)}); start it with "
                    "`ray start --head` and give its address, or use --ray local"
                ) from error
        stack.callback(ray.shutdown)
        yield environment


def _knock(address: str) -> None:
    """Refuses an address where nothing listens, since Ray would go on trying for minutes."""
    if found := re.fullmatch(r"([^:/]+):(\d+)", address):
        socket.create_connection((found[1], int(found[2])), ANSWER_S).close()


@contextlib.contextmanager
def kept_to_this_machine(home: Path) -> Iterator[None]:
    """Makes a Ray that starts meanwhile listen on the loopback only, and send nothing out.

    Even with usage statistics off, it asks the clouds' metadata servers where it runs, unless
    the home folder holds a cluster's description.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Ray would make this throwaway cluster's token itself, and say so on the terminal.
    (token := home / ".ray/auth_token").parent.mkdir(mode=0o700, exist_ok=True)
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    settings = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    with mock.patch.dict(os.environ, settings):
        yield
