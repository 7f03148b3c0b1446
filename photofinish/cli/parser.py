"""Builds the command line's parser from the scenarios' records, and turns arguments into values."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from photofinish import __version__
from photofinish.cli import result_options
from photofinish.errors import InputError
from photofinish.estimation import options as estimate_options
from photofinish.measure.options import THOROUGH, MeasureOptions, deadline_after
from photofinish.options import shared
from photofinish.options.option import Option, Sections, option, switch
from photofinish.request import Request, check_example
from photofinish.results.schema import Limits
from photofinish.scenarios.table import BY_COMMAND, SCENARIOS

Settings = TypeVar("Settings")
MODELS = option("models", "see `photofinish list`", nargs="*", metavar="MODEL")
DETAILS = switch("--details", "print the whole report, with diagnoses, estimates and energy")
SWEEPS = (
    switch("--dry-run", "list the rows, and measure nothing"),
    option("--ray", "spread the rows over a Ray cluster", metavar="ADDRESS|local"),
)
# These options are given once for each value, and their keywords may be plural.
REPEATED = {"inputs": "input", "candidates": "candidate"}
# The command that takes a sweep file, whose entries may be of any scenario.
SWEEP_COMMAND = "run"
SWEEP_FILE = (
    option("--config", "a sweep file, in place of MODEL", type=Path, metavar="FILE"),
    option("--only", "keep its entries with such a model or `out`", metavar="PATTERN"),
)


class _Raising(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(re.sub(r"--([a-z0-9-]+)", lambda flag: flag[1].replace("-", "_"), message))


def from_keywords(
    command: str, subjects: Sequence[str], options: Mapping[str, Any]
) -> argparse.Namespace:
    """Python's keywords go through the command line's grammar, so both take and refuse the same."""
    words = []
    for key, value in options.items():
        flag = f"--{REPEATED.get(key, key).replace('_', '-')}"
        if value is None or isinstance(value, bool):
            words += [flag] if value else []
        elif flag[2:] in REPEATED.values() and isinstance(value, list | tuple):
            words += [f"{flag}={each}" for each in value]
        elif isinstance(value, Mapping):
            words.append(f"{flag}={json.dumps({str(k): v for k, v in value.items()}, default=str)}")
        else:
            several = isinstance(value, Iterable) and not isinstance(value, str)
            words.append(f"{flag}={','.join(map(str, value)) if several else value}")
    return parser(_Raising).parse_args([command, *words, *(["--", *subjects] if subjects else [])])


@functools.cache
def keywords(command: str) -> frozenset[str]:
    """Lists the keywords that `from_keywords` takes for a command."""
    flags = parser(_Raising).parse_args([command, "MODEL"]).flags
    return frozenset(flag[2:].replace("-", "_") for flag in flags if flag.startswith("--"))


def applied(defaults: Settings, args: argparse.Namespace) -> Settings:
    """Replaces those fields of a dataclass that the command line gives."""
    fields: Any = defaults
    given = {field.name: vars(args).get(field.name) for field in dataclasses.fields(fields)}
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in given.items() if v is not None}
    return dataclasses.replace(fields, **given)


def request_of(args: argparse.Namespace) -> Request:
    """Refuses options that contradict each other, and gives the request that they make."""
    given, scenario = vars(args), BY_COMMAND.get(args.command)
    request = applied(Request(models=()), args)
    if scenario:
        request = dataclasses.replace(request, scenario=scenario.name)
    default_model = SCENARIOS[request.scenario].default_model
    if not (args.models or default_model):
        raise InputError("name a model to measure; `photofinish list` shows some")
    if given.get("weights") and (args.random_weights or len(set(args.models)) > 1):
        raise InputError("--weights are for one model, and not for --random-weights; leave one out")
    if given.get("profile") and args.profile.is_file():
        raise InputError(f"{args.profile} is a file; give --profile a folder")
    check_example("--input-shape", given.get("input_shape") or ())
    check_example("--image-size", (3, *[max(given.get("image_size") or [1])] * 2))
    if scenario:
        scenario.check_options(args)
        own = {each.dest: given[each.dest] for each in scenario.own_options}
        request = dataclasses.replace(request, own_options=own or None)
    return dataclasses.replace(request, models=request.models or (str(default_model),))


def measure_options_of(args: argparse.Namespace) -> MeasureOptions:
    """Gives the options for measuring. A time budget starts with this call."""
    usual = dataclasses.replace(
        THOROUGH if args.thorough else MeasureOptions(),
        deadline=deadline_after(args.time_budget),
        typed_limits=Limits().with_options(vars(args)).typed,
    )
    return applied(usual, args)


@functools.cache
def parser(
    kind: type[argparse.ArgumentParser] = argparse.ArgumentParser,
) -> argparse.ArgumentParser:
    top = kind(
        prog="photofinish",
        description="Find the fastest way to run a model that still gives the right answers.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"photofinish {__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, about: str, sections: Sections, hidden: Sequence[Option] = ()) -> None:
        made = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        made.set_defaults(flags=made._option_string_actions)
        _add_options(made, sections, hidden)

    for scenario in SCENARIOS.values():
        sections = {
            scenario.name: (MODELS, *scenario.own_options),
            **scenario.options,
            "the result file": shared.RESULT_FILE,
        }
        # These hold for a whole run, so Python and the entries of a sweep file do not take them.
        if kind is not _Raising:
            sections["what is printed"] = (DETAILS,)
            sections["sweeps"] = SWEEPS + (SWEEP_FILE if scenario.command == SWEEP_COMMAND else ())
        command(scenario.command, scenario.about, sections, scenario.refused_options)
    sections = {"models": (MODELS,), **estimate_options.OPTIONS}
    command("estimate", "predict memory and time, with no GPU", sections)
    about = "time operators on this machine's GPU, for estimates to learn from"
    command("measure-gpu", about, estimate_options.MEASURE_GPU)
    command("report", "turn result files into markdown, HTML or CSV", result_options.REPORT)
    command("pick", "choose the best row within limits, and export it", result_options.PICK)
    command("compare", "flag what got worse between two result files", result_options.COMPARE)
    command("list", "show the models and variants", {})
    command("doctor", "show what can run on this machine, and why the rest cannot", {})
    return top


def _add_options(
    command: argparse.ArgumentParser, sections: Sections, hidden: Sequence[Option]
) -> None:
    """Adds the options under their headings, with the common ones taken out and put first."""
    every = [each for section in sections.values() for each in section]
    common = [each for flag in shared.COMMON for each in every if flag in each.flags]
    first = [each for each in every if not each.flags[0].startswith("-")] + common
    rivals = {each.exclusive for each in first} - {None}
    first += [each for each in every if each.exclusive in rivals and each not in first]
    rest = {title: [each for each in own if each not in first] for title, own in sections.items()}
    for title, options in {"common options": first, **rest}.items():
        section = command.add_argument_group(title)
        exclusive = functools.cache(lambda _, within=section: within.add_mutually_exclusive_group())
        for each in options:
            target = exclusive(each.exclusive) if each.exclusive else section
            target.add_argument(*each.flags, **each.settings)
    for each in hidden:
        command.add_argument(*each.flags, **{**each.settings, "help": argparse.SUPPRESS})
    # The usual line would list every option before the help has explained one.
    operands = " ".join(_operand(each) for each in first if not each.flags[0].startswith("-"))
    command.usage = f"%(prog)s {operands} [options]" if every else None


def _operand(positional: Option) -> str:
    name = positional.settings["metavar"]
    return {"*": f"[{name} ...]", "?": f"[{name}]"}.get(positional.settings.get("nargs", ""), name)
