"""Pickles of models: for other workers, and for places without photofinish or the user's files."""

import contextlib
import dataclasses
import marshal
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.nn.utils import parametrize

from photofinish.errors import InputError, one_line
from photofinish.loading.settings import Settings, apply_settings, current_settings
from photofinish.system.own_code import own_modules


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # In 2.11, torch.compile looks for a function's globals in the module that they name.
        # A function that is stored whole has its own, so they name none.
        if isinstance(value, types.FunctionType):
            package = {"__package__": value.__globals__.get("__package__")}
            self.globals_ref.setdefault(id(value.__globals__), package)
        # Cloudpickle drops a function's file name, which warnings cite. An export goes without.
        if isinstance(value, types.CodeType) and not _is_exporting():
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):
            return _blank, *_without_parametrizations(value)
        return super().reducer_override(value)


def _is_exporting() -> bool:
    return bool(cloudpickle.list_registry_pickle_by_value())


def _blank(kind: type) -> object:
    return object.__new__(kind)


@torch.no_grad()
def _without_parametrizations(module: Any) -> tuple[tuple[type], dict[str, Any]]:
    """PyTorch refuses to pickle them, so each is stored as the weight that it computes."""
    weights = {
        name: torch.nn.Parameter(
            getattr(module, name), any(p.requires_grad for p in of.parameters())
        )
        for name, of in module.parametrizations.items()
    }
    state = vars(module) | {
        "_parameters": module._parameters | weights,
        "_modules": {k: v for k, v in module._modules.items() if k != "parametrizations"},
    }
    return (parametrize.type_before_parametrizations(module),), state


@dataclasses.dataclass(frozen=True)
class _WithSettings:
    """Loads as `value` alone, after its modules have been imported and given their settings."""

    value: Any
    settings: Settings

    def __reduce__(self) -> tuple[Any, ...]:
        return _after_settings, (self.value, self.settings)


def _after_settings(value: Any, settings: Settings) -> Any:
    apply_settings(settings)
    return value


def save(module: Any, path: Path) -> None:
    """Stores a module with the settings of the user's code, or with that code where it must.

    What cannot be imported, such as a notebook's class, is always stored with its code.
    """
    if not _is_exporting():
        module = _WithSettings(module, current_settings())
    torch.save(module, path, pickle_module=types.SimpleNamespace(Pickler=_Pickler, __name__=""))


def save_given(value: Any, path: Path, what: str, cure: str) -> None:
    """For a caller's own objects, which can hold anything."""
    try:
        save(value, path)
    except Exception as error:
        message = f"{what} cannot be copied to a worker ({one_line(error)}); {cure}"
        raise InputError(message) from error


@contextlib.contextmanager
def own_code_included() -> Iterator[None]:
    """Meanwhile, cloudpickle stores the code itself of whatever is not an installed library."""
    own = [module for name, module in own_modules().items() if "." not in name]
    own.append(sys.modules["photofinish"])
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
