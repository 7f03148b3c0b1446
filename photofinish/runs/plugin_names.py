"""The names of the models and variants. Learning them takes seconds, so the cache keeps them."""

import contextlib
import functools
import json
import os
import platform
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import photofinish
from photofinish.interfaces import Variant
from photofinish.processes.worker import ForkServer
from photofinish.runs import calls
from photofinish.runs.server import start_server
from photofinish.storage import cache
from photofinish.system.packages import versions

GROUPS = ("backends", "models")
FILE = "names.json"


@functools.cache
def names(running: ForkServer | None = None) -> dict[str, Any]:
    """Describes the plug-ins, and asks a server if the cache does not know them."""

    def make(folder: Path) -> None:
        with contextlib.nullcontext(running) if running else start_server() as server:
            (folder / FILE).write_text(server.call(calls.plugin_names()))

    return _read(make)


def cached_names() -> dict[str, Any] | None:
    """Describes the plug-ins only if the cache knows them."""

    def give_up(folder: Path) -> None:
        raise FileNotFoundError(folder / FILE)

    with contextlib.suppress(OSError):
        return _read(give_up)
    return None


def third_party_plugins() -> list[str]:
    """Lists the installed backends and models that are not built in."""
    return sorted(each.value for g in GROUPS for each in entry_points(group=f"photofinish.{g}"))


def _read(make: Callable[[Path], None]) -> dict[str, Any]:
    files = (f for top in photofinish.__path__ for g in GROUPS for f in Path(top, g).rglob("*.py"))
    key = [
        *(platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), versions()),
        sorted((file.name, file.stat().st_mtime) for file in files),
        third_party_plugins(),
    ]
    found = json.loads((cache.entry("plugin-names", key, make).folder / FILE).read_text())
    return found | {"variants": {each["name"]: Variant(**each) for each in found["variants"]}}
