"""Finds a module's arguments, and wraps modules so that all take their inputs by name."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from photofinish.datasets.preprocessing import Input
from photofinish.datasets.store import as_array
from photofinish.errors import InputError
from photofinish.request import check_example

INPUT_OPTION = re.compile(r"(.+)=([\d,x]*)(?::(float32|u?int8|int16|int32|int64|bool)(?::(\d+))?)?")


class ByPosition(nn.Module):
    """A wrapper that takes named inputs, and passes them to the model in the order of `names`."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, tuple(names)

    def forward(self, **inputs: torch.Tensor) -> Any:
        return self.model(*[inputs[name] for name in self.names if name in inputs])


class AsDictionary(nn.Module):
    """A wrapper that takes named inputs, and passes them to the model as one dictionary."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: torch.Tensor) -> Any:
        return self.model(inputs)


class Counted(nn.Module):
    """A wrapper for a model that returns a dictionary for each example, as detectors do.

    The tensors under each key are padded and stacked. A last output, `counts`, says how many rows
    each example really has.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        found = self.model(**inputs)
        # Unlike `len`, this stays a variable in a trace.
        counts = torch.stack([torch._shape_as_tensor(next(iter(e.values())))[0] for e in found])
        most: Any = counts.max()

        def padded(rows: torch.Tensor) -> torch.Tensor:
            return torch.cat([rows, rows.new_zeros((most, *rows.shape[1:]))])[:most]

        stacked = {name: torch.stack([padded(each[name]) for each in found]) for name in found[0]}
        return stacked | {"counts": counts}


def _counted(module: nn.Module, inner: Callable[[nn.Module], nn.Module] | None) -> nn.Module:
    return Counted(inner(module) if inner else module)


def wrapper_of(module: nn.Module) -> Callable[[nn.Module], nn.Module] | None:
    """Return a function that wraps another module as this one is wrapped, if it is."""
    if isinstance(module, Counted):
        return functools.partial(_counted, inner=wrapper_of(module.model))
    if isinstance(module, ByPosition):
        return functools.partial(ByPosition, names=module.names)
    return AsDictionary if isinstance(module, AsDictionary) else None


def named(module: nn.Module, given: Sequence[Input] = ()) -> tuple[nn.Module, list[Input]]:
    """Return the module, wrapped if needed so that it takes inputs by name, and those inputs.

    The inputs are those `given`, or else the module's arguments. Given inputs without a name take
    the names of the arguments, in order.
    """
    arguments, takes = arguments_of(module)
    names = [each.name for each in arguments]
    inputs = list(given) or arguments or [Input("input")]
    if not inputs[0].name:
        names += [f"input_{index}" for index in range(len(names), len(inputs))]
        if len(inputs) > len(arguments) and "any count" not in takes:
            raise InputError(
                f"{len(inputs)} inputs are given, and the model takes {_list(arguments)}"
            )
        inputs = [dataclasses.replace(i, name=name) for i, name in zip(inputs, names, strict=False)]
    wanted = [each.name for each in inputs]
    required = [each.name for each in arguments if not each.optional]
    if len(required) == 1 and required[0] not in wanted and set(wanted).isdisjoint(names):
        return AsDictionary(module), inputs
    unknown = [name for name in wanted if name not in names] if takes == {"names"} else []
    if unknown or set(required) - set(wanted):
        raise InputError(
            f"the inputs are {', '.join(wanted)}, and the model takes {_list(arguments)}; "
            "give each input under its argument's name"
        )
    if "any name" in takes and given and given[0].name:
        return module, inputs
    by_name = "names" in takes and set(wanted) <= {each.name for each in arguments}
    return (module if by_name else ByPosition(module, names or wanted)), inputs


def parse_input(text: str) -> Input:
    if not (found := INPUT_OPTION.fullmatch(text.strip())):
        raise InputError(
            f"cannot read --input {text}; write NAME=SHAPE[:TYPE[:BOUND]], as in image=3,224,224 "
            "or ids=128:int64:30000, with a type of float32, int64, int32, uint8 or bool"
        )
    shape = tuple(map(int, re.findall(r"\d+", found[2])))
    check_example(f"--input {found[1]}", shape)
    return Input(found[1], shape, found[3] or "float32", bound=max(int(found[4] or 2), 1))


def as_arrays(batch: Any) -> list[tuple[str, np.ndarray]]:
    """Convert a tensor, or a tuple or dictionary of tensors, to pairs of a name and an array.

    The name is empty unless the batch is a dictionary.
    """
    if isinstance(batch, Mapping):
        pairs = [(str(name), value) for name, value in batch.items()]
    else:
        pairs = [("", each) for each in (batch if isinstance(batch, tuple | list) else [batch])]
    arrays: list[tuple[str, np.ndarray]] = []
    for name, value in pairs:
        if isinstance(value, torch.Tensor):
            if value.is_meta or value.is_nested or value.layout != torch.strided:
                raise InputError(
                    f"the input {name or len(arrays)} is a meta, nested or sparse tensor; give "
                    "dense tensors with real values, and convert them in a wrapping module"
                )
            value = as_array(value)
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiub" or not value.ndim:
            raise InputError(
                f"the input {name or len(arrays)} is {str(value)[:30]!r}, not a batch; give "
                "tensors that begin with the batch dimension, and set any other argument in a "
                "wrapping module"
            )
        arrays.append((name, value))
    if len({len(array) for _, array in arrays}) != 1 or not len(arrays[0][1]):
        shapes = [array.shape for _, array in arrays]
        raise InputError(f"the inputs have shapes {shapes}; all must begin with one batch size")
    return arrays


def arguments_of(module: nn.Module) -> tuple[list[Input], set[str]]:
    """Return the arguments of the module's `forward`, and the ways in which it takes them.

    The ways are `names` (by keyword), `any count` (`*args`) and `any name` (`**kwargs`).
    """
    if isinstance(module, torch.jit.ScriptModule):
        schema = module._c._get_method("forward").schema
        return [Input(a.name, optional=a.has_default_value()) for a in schema.arguments[1:]], set()
    found = inspect.signature(module.forward).parameters.values()
    kinds = {each.kind for each in found}
    plain = [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    takes = {
        "names": inspect.Parameter.POSITIONAL_ONLY not in kinds,
        "any count": inspect.Parameter.VAR_POSITIONAL in kinds,
        "any name": inspect.Parameter.VAR_KEYWORD in kinds,
    }
    arguments = [Input(each.name, optional=each.default is not each.empty) for each in plain]
    return arguments, {how for how, does in takes.items() if does}


def _list(arguments: Sequence[Input]) -> str:
    return ", ".join(each.name for each in arguments[:8]) or "none"
