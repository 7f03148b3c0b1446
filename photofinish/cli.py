"""The commands, and the edge where exceptions become messages and exit statuses."""

import argparse
import dataclasses
import io
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from photofinish.arguments import parser
from photofinish.errors import InputError, RowFailure
from photofinish.folders import shortest
from photofinish.processes.worker import Call, ForkServer
from photofinish.report.conclusions import verdict
from photofinish.report.markdown import report, update_between_markers
from photofinish.report.sections import Section, sections
from photofinish.result_file import ResultFile, newest_run, open_result_file
from photofinish.results import read_results


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    args = parser().parse_args(argv)
    commands = {"run": _run, "report": _report, "list": _list, "doctor": _doctor}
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


def _run(args: argparse.Namespace) -> int:
    if args.prune_method and args.prune is None:
        raise InputError("--prune-method needs the share of weights to take out: --prune 0.2")
    with (
        open_result_file(args.out, resume=args.resume, overwrite=args.overwrite) as file,
        ForkServer(args.verbose) as server,
    ):
        # Imported while the server imports its own, and never for a report.
        from photofinish.inference.request import Request
        from photofinish.inference.run import run
        from photofinish.measure.heats import Effort

        request = _with_options(Request(models=(), examples=args.examples), args)
        file.limits = _with_options(file.limits, args)
        if args.resume:
            print(f"Resuming {shortest(file.path)}", file=sys.stderr)
        done: list[Section] = []
        try:
            for model in run(request, _with_options(Effort(), args), server, file):
                finished = [each for each in sections(file.results) if each.model == model]
                print(report(finished), flush=True)
                done += finished
        except BaseException:
            if file.rows:
                kept = shlex.quote(str(shortest(file.path)))
                print(
                    f"Finished rows are kept; to go on, add --resume --out {kept}", file=sys.stderr
                )
            raise
        finally:
            if done:
                print(_closing(done, file), flush=True)
    measured = (any(row.is_baseline and row.status == "ok" for row in each.rows) for each in done)
    return 0 if all(measured) else 1


def _closing(done: Sequence[Section], file: ResultFile) -> str:
    lines = ["## Fastest sound variant", "", "```"]
    for section in done:
        flag = " (random weights)" if section.random_weights else ""
        lines += [f"{section.model}{flag} on {verdict(heat)}" for heat in section.heats]
    path = shortest(file.path)
    program = [str(shortest(Path(sys.executable))), "-m", "photofinish"]
    next_steps = {
        "these tables again": ["report", str(path)],
        "save them": ["report", str(path), "--out", str(path.with_name(f"{path.stem}.md"))],
        "other models and variants": ["list"],
    }
    lines += ["", f"Results: {path}", "", "Next:"]
    lines += [f"  {shlex.join(program + words)}  # {what}" for what, words in next_steps.items()]
    return "\n".join([*lines, "```"])


def _report(args: argparse.Namespace) -> int:
    found: list[Section] = []
    for path in args.files or [newest_run()]:
        if not args.files:
            print(f"The newest run is {shortest(path)}", file=sys.stderr)
        results = read_results(path)
        if not results.rows:
            raise InputError(f"{path} holds no rows; run a benchmark first")
        found += sections(dataclasses.replace(results, limits=_with_options(results.limits, args)))
    if args.update:
        update_between_markers(args.update, found)
    elif args.out and args.out.suffix.lower() == ".json":
        raise InputError(f"the report is markdown, and {args.out} may hold results; use a .md name")
    elif args.out:
        args.out.write_text(report(found), encoding="utf-8")
    else:
        print(report(found), end="")
    return 0


def _list(args: argparse.Namespace) -> int:
    return _print_from_worker("photofinish.catalog:listing")


def _doctor(args: argparse.Namespace) -> int:
    return _print_from_worker("photofinish.catalog:diagnosis")


def _print_from_worker(function: str) -> int:
    with ForkServer() as server:
        print(server.call(Call(function)))
    return 0


def _with_options(defaults: Any, args: argparse.Namespace) -> Any:
    """A dataclass of settings, with those of its fields that the command line gives."""
    given = {field.name: vars(args).get(field.name) for field in dataclasses.fields(defaults)}
    return dataclasses.replace(defaults, **{k: v for k, v in given.items() if v is not None})


def _fail(message: str, status: int) -> int:
    print(f"photofinish: {message}", file=sys.stderr)
    return status
