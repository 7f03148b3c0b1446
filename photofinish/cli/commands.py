"""Runs the commands, and turns their exceptions into messages and exit statuses."""

import argparse
import contextlib
import dataclasses
import gc
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from photofinish.cli import measuring
from photofinish.cli.parser import applied, parser
from photofinish.errors import InputError, RowFailure
from photofinish.report.markdown import START, report, update_between_markers
from photofinish.report.pick import PickOptions, pick
from photofinish.report.records import to_csv
from photofinish.report.sections import Section, sections
from photofinish.report.views import matching, one_model, refuse_unusable_limits
from photofinish.request import Origin
from photofinish.results.schema import Results, read_results
from photofinish.results.writer import newest_run
from photofinish.runs import calls
from photofinish.runs.server import start_server
from photofinish.scenarios.table import BY_COMMAND
from photofinish.storage.paths import shortest


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    args = parser().parse_args(argv)
    commands = {
        **dict.fromkeys(BY_COMMAND, measuring.measure),
        "estimate": measuring.estimate,
        "measure-gpu": _measure_gpu,
        "report": _report,
        "pick": _pick,
        "compare": _compare,
        "list": _list,
        "doctor": _doctor,
    }
    try:
        return commands[args.command](args)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except InputError as error:
        return _fail(str(error), 2)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        return _fail(f"cannot use {error.filename}: {error.strerror}; check the path", 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, RowFailure) as error:
        return _fail(str(error), 1)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Pauses the garbage collector, which would walk every sample of a large file in vain."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_uncollected()
def _report(args: argparse.Namespace) -> int:
    found: list[Section] = []
    for path in args.files or [_newest()]:
        found += sections(_read(path, args), path.name, args.price_per_hour)
    refuse_unusable_limits(found, vars(args))
    used = {key for each in found for device in each.devices for key in each.price_keys(device)}
    if unused := set(args.price_per_hour or ()) - used:
        names = {each.hardware(device): None for each in found for device in each.devices}
        raise InputError(f"no hardware is called {min(unused)!r}; there is {', '.join(names)}")
    suffix = args.out.suffix.lower() if args.out else ""
    kind = args.format or {".html": "html", ".htm": "html", ".csv": "csv"}.get(suffix, "markdown")
    if args.update and kind != "markdown":
        raise InputError(f"--update writes markdown; for {kind}, use --out")
    if args.update:
        update_between_markers(args.update, found)
        return 0
    if args.out:
        _refuse_to_destroy(args.out, args.files)
    if kind == "html":
        from photofinish.report.page import page

        text = page(found)
    else:
        text = to_csv(found) if kind == "csv" else report(found)
    if args.out:
        args.out.write_text(text, encoding="utf-8", errors="replace")
    else:
        print(text, end="")
    return 0


def _refuse_to_destroy(out: Path, read: Sequence[Path]) -> None:
    if out.suffix.lower() == ".json" or out.resolve() in [path.resolve() for path in read]:
        raise InputError(f"a report is not JSON, and {out} may hold results; use another name")
    if out.is_file() and START.encode() in out.read_bytes():
        raise InputError(
            f"{out} has a place for results, and --out would replace all; use --update"
        )


def _pick(args: argparse.Namespace) -> int:
    path = args.file or _newest()
    found = matching(sections(results := _read(path, args)), vars(args))
    if args.export or args.json:
        found = [one_model(found, vars(args))]
    picks = [pick(section, applied(PickOptions(), args)) for section in found]
    if not args.json:
        print("\n\n".join(map(str, picks)), flush=True)
    if args.export and (winner := picks[0].row):
        from photofinish.runs.export import export, summary

        with start_server(args.verbose) as server:
            origin = _origin(results, path, args)
            checked = export(winner, origin, args.export, args.overwrite, server)
        picks = [dataclasses.replace(picks[0], export=checked)]
        if not args.json:
            print(f"\n{summary(winner, args.export, checked)}")
    if args.json:
        print(json.dumps(picks[0].to_dict()))
    return 0 if all(picks) else 1


def _compare(args: argparse.Namespace) -> int:
    from photofinish.report import compare

    old, new = (_read(path, args) for path in (args.old, args.new))
    pairs, rematched = compare.matched(old, new), None
    if args.rematch:
        from photofinish.runs.rematch import rematch

        origins = [_origin(old, args.old, args), _origin(new, args.new, args)]
        with start_server(args.verbose) as server:
            rematched = rematch(
                compare.comparable_here(pairs, old, new), origins, args.rematch, server
            )
    found = compare.changes(old, new, args.fail_above, rematched, args.f1_drop)
    print(compare.report(found, old, new, rematched=bool(args.rematch)), end="")
    return 1 if compare.losses(old, new) or any(each.regressions for each in found) else 0


def _newest() -> Path:
    print(f"The newest run is {shortest(path := newest_run())}", file=sys.stderr)
    return path


def _read(path: Path, args: argparse.Namespace) -> Results:
    results = read_results(path)
    if not results.rows:
        raise InputError(f"{path} holds no rows; run a benchmark first")
    return dataclasses.replace(results, limits=results.limits.with_options(vars(args)))


def _origin(results: Results, path: Path, args: argparse.Namespace) -> Origin:
    return applied(Origin(results=results, path=path), args)


def _measure_gpu(args: argparse.Namespace) -> int:
    from photofinish.runs.gpu_measurement import measure_gpu

    with start_server(args.verbose) as server:
        path = measure_gpu(args.name, f"cuda:{args.index}", args.overwrite, server)
    print(f"Wrote {path}. Any machine that has this file can `estimate --gpu {path.stem}`.")
    return 0


def _list(args: argparse.Namespace) -> int:
    from photofinish.runs.dry_run import names

    with start_server() as server:
        print(server.call(calls.list_plugins()))
        # Set-up runs this command, so that even the first dry run is quick.
        names(server)
    return 0


def _doctor(args: argparse.Namespace) -> int:
    with start_server() as server:
        print(server.call(calls.diagnose_machine()))
    return 0


def _fail(message: str, status: int) -> int:
    print(f"photofinish: {message}", file=sys.stderr)
    return status
