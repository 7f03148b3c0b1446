"""Pickles models, for other workers and for machines without photofinish or the user's files."""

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
        # In torch 2.11, torch.compile looks up a function's globals in the module that they name. A
        # function that is pickled by value has globals of its own, so they must name no module.
        if isinstance(value, types.FunctionType):
            package = {"__package__": value.__globals__.get("__package__")}
            self.globals_ref.setdefault(id(value.__globals__), package)
        # Cloudpickle drops a function's file name, which warnings cite. Keep it, except in an
        # export.
        if isinstance(value, types.CodeType) and not _is_exporting():
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):
            return _new_instance, *_without_parametrizations(value)
        return super().reducer_override(value)


def _is_exporting() -> bool:
    return bool(cloudpickle.list_registry_pickle_by_value())


def _new_instance(kind: type) -> object:
    return object.__new__(kind)


@torch.no_grad()
def _without_parametrizations(module: Any) -> tuple[tuple[type], dict[str, Any]]:
    """Return a module's class and state, with each parametrization replaced by its weight.

    PyTorch refuses to pickle a parametrization.
    """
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
    """A wrapper that unpickles as `value`, after applying `settings` to the modules it imported."""

    value: Any
    settings: Settings

    def __reduce__(self) -> tuple[Any, ...]:
        return _after_settings, (self.value, self.settings)


def _after_settings(value: Any, settings: Settings) -> Any:
    apply_settings(settings)
    return value


def save(module: Any, path: Path) -> None:
    """Store a module with the settings of the user's code, or in an export with the code itself.

    A class that cannot be imported, such as a notebook's, is always stored with its code.
    """
    if not _is_exporting():
        module = _WithSettings(module, current_settings())
    torch.save(module, path, pickle_module=types.SimpleNamespace(Pickler=_Pickler, __name__=""))


def save_given(value: Any, path: Path, what: str, cure: str) -> None:
    """Store a caller's own object, and raise an `InputError` if it cannot be pickled."""
    try:
        save(value, path)
    except Exception as error:
        message = f"{what} cannot be copied to a worker ({one_line(error)}); {cure}"
        raise InputError(message) from error


@contextlib.contextmanager
def own_code_included(photofinish_too: bool = True) -> Iterator[None]:
    """Within this block, make cloudpickle store all code by value except installed libraries."""
    own = [module for name, module in own_modules().items() if "." not in name]
    if photofinish_too:
        own.append(sys.modules["photofinish"])
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
