"""Describes what photofinish offers to programs: its names, their signatures, and its flags."""

import argparse
import dataclasses
import inspect

import photofinish
from photofinish.cli.parser import parser


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, each.default is each.empty] for each in found]


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = {*vars(kind), *inspect.get_annotations(kind), *(each.name for each in fields)}
    return sorted(name for name in names if not name.startswith("_"))


def signatures():
    """Maps each public function, constructor and method to its parameters."""
    found = {}
    for name in photofinish.__all__:
        value = getattr(photofinish, name)
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            found[name] = parameters(value)
        for member in members(value) if inspect.isclass(value) else ():
            method = vars(value).get(member)
            is_method = inspect.isfunction(method) and not dataclasses.is_dataclass(value)
            found[f"{name}.{member}"] = parameters(method) if is_method else []
        found.setdefault(name, [])
    return found


def flags():
    """Maps each command's flags to their count of values and their choices."""
    (commands,) = (a for a in parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"{name} {flag}": [action.nargs, sorted(action.choices or ())]
        for name, command in commands.choices.items()
        for action in command._actions
        for flag in action.option_strings
    }
