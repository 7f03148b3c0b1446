"""A sweep file: TOML with a table for each command line. `docs/sweeps.md` describes it."""

import argparse
import contextlib
import dataclasses
import fnmatch
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from photofinish.cli import parser
from photofinish.errors import InputError
from photofinish.report.text import listed
from photofinish.results.schema import Limits
from photofinish.scenarios.table import BY_COMMAND

COMMANDS = (*BY_COMMAND, "estimate")
MAX_CHARACTERS = 2**20
OF_THE_WHOLE_RUN = ("help", "resume", "overwrite", "verbose", "time_budget")
NAMED_PATHS = ("data", "calibration_data", "weights", "tokenizer", "prompts")


def read_sweep(path: Path, given: Mapping[str, Any], only: str | None) -> list[argparse.Namespace]:
    """Gives the arguments of each entry.

    The command line's options in `given` replace the file's.
    """
    document = _document(path)
    shared = {key: value for key, value in document.items() if key not in COMMANDS}
    folder, given = path.resolve().parent, dict(_with_absolute_paths(given))
    _check_keys(shared, set().union(*map(_keys, COMMANDS)), str(path))
    entries = []
    for command, number, table in _tables(document, path):
        where = f"{path}, [[{command}]] {number}"
        _check_keys(table, _keys(command), where)
        options = {key: value for key, value in shared.items() if key in _keys(command)} | table
        entry = _entry(command, options, folder, where)
        if only is None or _narrowed(entry, only):
            vars(entry).update({key: value for key, value in given.items() if key in entry})
            entries.append(entry)
    if not entries:
        raise InputError(
            f"no entry of {path} has a model or an `out` like {only!r}; correct --only"
            if only is not None
            else f'{path} has nothing to measure; add the lines [[run]] and models = ["resnet18"]'
        )
    _check_limits(entries, path)
    return entries


def _document(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text in UTF-8; save it in that encoding") from error
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"{path} is over {MAX_CHARACTERS >> 20} MB, too large for a sweep; split it"
        )
    try:
        return _spelled_alike(tomllib.loads(text), str(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML ({error}); {_cure(text, str(error))}") from error


def _cure(text: str, error: str) -> str:
    """Quotes the line with escapes, since a no-break space or a curly quote looks right."""
    if not (found := re.search(r"at line (\d+)", error)):
        return "correct it"
    line = text.split("\n")[int(found[1]) - 1].strip(" \t")
    hint = ", and write a path with / between its folders" if "\\" in line else ""
    return f"correct {line[:100]!a}{hint}"


def _spelled_alike(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        name = {"model": "models", "inputs": "input"}.get(name, name)
        if name in found:
            raise InputError(f"{where} has {key} in two spellings; use one")
        found[name] = value
    return found


def _tables(document: Mapping[str, Any], path: Path) -> Iterator[tuple[str, int, dict[str, Any]]]:
    for command in (key for key in document if key in COMMANDS):
        tables = document[command] if isinstance(document[command], list) else [document[command]]
        for number, table in enumerate(tables, 1):
            if not isinstance(table, dict):
                raise InputError(f"in {path}, {command} is no table; start one with [[{command}]]")
            yield command, number, _spelled_alike(table, f"{path}, [[{command}]] {number}")


def _keys(command: str) -> set[str]:
    return {"models", *parser.keywords(command)} - set(OF_THE_WHOLE_RUN)


def _check_keys(table: Mapping[str, Any], known: set[str], where: str) -> None:
    for key in (key for key in table if key not in known):
        raise InputError(
            f"{where}: {key} is no option there; tables are "
            f"{listed(f'[[{each}]]' for each in COMMANDS)}, and they take models and the options "
            "that `photofinish COMMAND --help` shows, but for those of the whole run"
        )


def _entry(command: str, options: dict[str, Any], folder: Path, where: str) -> argparse.Namespace:
    models = options.pop("models", [])
    models = models if isinstance(models, list) else [models]
    paths = [*models, *map(options.get, ("out", *NAMED_PATHS))]
    try:
        if not all(isinstance(each, str) for each in models):
            raise InputError('models must be text, as in models = ["resnet18"]')
        if "\\x00" in repr([models, options]):
            raise InputError("a value holds a NUL character; remove it")
        if any(isinstance(each, str) and re.search("[\b\t\n\f\r]", each) for each in paths):
            raise InputError(
                "a backslash starts an escape; write a path with / between its folders"
            )
        with contextlib.chdir(folder):
            parser.request_of(entry := parser.from_keywords(command, models, options))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    for key, value in vars(entry).items():
        vars(entry)[key] = folder / value if isinstance(value, Path) else value
    entry.folder = str(folder)
    return entry


def _with_absolute_paths(given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Makes the command line's paths absolute, as an entry's start from the file's folder."""
    for key, value in given.items():
        is_path = key in NAMED_PATHS and Path(value).exists()
        yield key, str(Path(value).absolute()) if is_path else value


def _narrowed(entry: argparse.Namespace, only: str) -> bool:
    """Keeps the models that match, or all if `out` matches. It gives False if none is left."""

    def matches(name: str) -> bool:
        patterns = (each.strip() for each in only.lower().split(","))
        return any(fnmatch.fnmatchcase(name.lower(), each) for each in patterns)

    if entry.out and (matches(entry.out.name) or matches(entry.out.stem)):
        return True
    entry.models = list(filter(matches, parser.request_of(entry).models))
    return bool(entry.models)


def _check_limits(entries: list[argparse.Namespace], path: Path) -> None:
    seen: dict[tuple[Path | None, str], float] = {}
    for entry in entries:
        for name in (each.name for each in dataclasses.fields(Limits)):
            value = vars(entry).get(name)
            if value is not None and seen.setdefault((entry.out, name), value) != value:
                raise InputError(
                    f"in {path}, entries with one result file differ in {name}, which holds for "
                    "a whole file; give one of them its own `out`"
                )
