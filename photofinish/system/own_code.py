"""Tells the user's own modules from installed libraries, wherever on the path those live."""

import functools
import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType

LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def own_modules() -> dict[str, ModuleType]:
    """Lists the imported modules that belong neither to a library nor to photofinish."""
    return {
        name: module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] != "photofinish"
        and isinstance(module, ModuleType)
        and vars(module).get("__name__") == name
        and (place := _place_of(module))
        and not is_installed(place)
    }


@functools.cache
def is_installed(place: str) -> bool:
    """Tells whether a file or folder is part of Python, or was put there by an installer."""
    if LIBRARY_FOLDERS & set(place.split("/")) or place.startswith(sysconfig.get_path("stdlib")):
        return True
    path = Path(place).absolute()
    return any(each.name in installed_in(each.parent) for each in (path, *path.parents))


@functools.cache
def installed_in(folder: Path) -> frozenset[str]:
    """Names what installers recorded in a folder, as `pip install --target` does.

    A project in development has an `.egg-info` beside it but no record, and stays the user's own.
    """
    recorded = (each for each in distributions(path=[str(folder)]) if each.read_text("RECORD"))
    return frozenset(file.parts[0] for each in recorded for file in each.files or ())


def _place_of(module: ModuleType) -> str | None:
    """Gives None for modules without source, such as `torch.ops`, which make up a file's name."""
    place = vars(module).get("__file__") or next(iter(vars(module).get("__path__") or ()), None)
    return place if isinstance(place, str) and "/" in place else None
