"""Distinguishes the user's own modules from installed libraries, wherever those are on the path."""

import functools
import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType

LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def own_modules() -> dict[str, ModuleType]:
    """List the imported modules that belong neither to a library nor to photofinish."""
    return {
        name: module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] != "photofinish"
        and isinstance(module, ModuleType)
        and vars(module).get("__name__") == name
        and (location := _location_of(module))
        and not is_installed(location)
    }


@functools.cache
def is_installed(location: str) -> bool:
    """Return whether a file or folder is part of Python, or was put there by an installer."""
    if LIBRARY_FOLDERS & set(location.split("/")) or location.startswith(
        sysconfig.get_path("stdlib")
    ):
        return True
    path = Path(location).absolute()
    return any(each.name in installed_in(each.parent) for each in (path, *path.parents))


@functools.cache
def installed_in(folder: Path) -> frozenset[str]:
    """Return the top-level names that installers such as `pip --target` recorded in a folder.

    A project in development has an `.egg-info` beside it but no record, and stays the user's own.
    """
    recorded = (each for each in distributions(path=[str(folder)]) if each.read_text("RECORD"))
    return frozenset(file.parts[0] for each in recorded for file in each.files or ())


def _location_of(module: ModuleType) -> str | None:
    """Return a module's file or folder.

    Return None for a module without source, such as `torch.ops`, whose file name is made up.
    """
    location = vars(module).get("__file__") or next(iter(vars(module).get("__path__") or ()), None)
    return location if isinstance(location, str) and "/" in location else None
