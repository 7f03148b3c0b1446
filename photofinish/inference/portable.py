"""Pickles that load where neither photofinish nor the user's own files are."""

import contextlib
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle


@contextlib.contextmanager
def portable_pickle() -> Iterator[Any]:
    """cloudpickle, set to store the code itself of whatever is not an installed library."""
    own = [
        module
        for name, module in list(sys.modules.items())
        if "." not in name and getattr(module, "__name__", None) == name and _is_own(name, module)
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield cloudpickle
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _is_own(name: str, module: object) -> bool:
    place = vars(module).get("__file__") or next(iter(vars(module).get("__path__") or ()), None)
    if name == "photofinish" or not isinstance(place, str):
        return name == "photofinish"
    installed = {"site-packages", "dist-packages"} & set(Path(place).parts)
    return not installed and not Path(place).is_relative_to(sysconfig.get_path("stdlib"))
