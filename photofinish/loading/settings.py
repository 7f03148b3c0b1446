"""Carries the settings of the user's own modules from one process to another.

A pickle names a class, and a worker imports it afresh. Without this, the worker would lose
whatever a script had set since the import, such as `net.Config.temperature = 0.1`.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from photofinish.system.own_code import own_modules

SCALARS = (type(None), bool, int, float, str, bytes, torch.dtype)
# Anything larger or deeper is data rather than a setting.
MAX_ITEMS, MAX_VALUES, MAX_DEPTH = 1000, 2**16, 4


class Attributes(NamedTuple):
    """The `plain` values of a module, class or object, and the names of its `others`."""

    plain: dict[str, Any]
    others: list[str]


# Settings map a module's name and a path of attributes within it to what that path holds.
Settings = dict[tuple[str, ...], Attributes]


def current_settings() -> Settings:
    """Collect plain values from the user's modules, classes and configuration objects."""
    modules = own_modules()
    modules.pop("__main__", None)

    def holders(path: tuple[str, ...], holder: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
        yield path, holder
        for name, value in _attributes(holder) if len(path) < MAX_DEPTH else ():
            kind = value if issubclass(type(value), type) else type(value)
            is_own = kind.__module__ in modules and hasattr(value, "__dict__")
            if type(value) in (SimpleNamespace, argparse.Namespace) or is_own:
                yield from holders((*path, name), value)

    found = {
        path: _sorted_attributes(holder)
        for name, module in modules.items()
        for path, holder in holders((name,), module)
    }
    return {path: each for path, each in found.items() if each.plain}


def apply_settings(settings: Settings) -> None:
    """Set the values in those modules that this process has imported.

    A holder is left as it is if the other process had filled in something that cannot travel, such
    as a large table. A flag that says so must not arrive without it.
    """
    for (module, *path), (values, others) in settings.items():
        holder: Any = sys.modules.get(module)
        for name in path:
            holder = getattr(holder, "__dict__", {}).get(name)
        if not hasattr(holder, "__dict__") or any(_is_plain(vars(holder).get(n)) for n in others):
            continue
        if isinstance(holder, type):
            for name, value in values.items():
                type.__setattr__(holder, name, value)
        else:
            vars(holder).update(values)


def _sorted_attributes(holder: Any) -> Attributes:
    found = {name: value for name, value in _attributes(holder) if type(value) is not ModuleType}
    plain = {name: value for name, value in found.items() if _is_plain(value)}
    return Attributes(plain, [name for name in found if name not in plain])


def _attributes(holder: Any) -> list[tuple[str, Any]]:
    if issubclass(type(holder), torch.nn.Module):
        return []
    return [pair for pair in vars(holder).items() if not str(pair[0]).startswith("__")]


def _is_plain(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind is torch.Tensor:
        return value.numel() <= MAX_VALUES and not value.requires_grad
    if kind is np.ndarray:
        return value.size <= MAX_VALUES and value.dtype.kind in "fiub"
    if kind in (list, tuple, set, frozenset, dict):
        if len(value) > MAX_ITEMS or depth >= MAX_DEPTH:
            return False
        items = [*value, *value.values()] if kind is dict else value
        return all(_is_plain(each, depth + 1) for each in items)
    return kind in SCALARS or issubclass(kind, PurePath | np.number)
