"""The commands that write result files: one command line, or the entries of a sweep file."""

import argparse
import contextlib
import dataclasses
import math
import sys
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from photofinish.cli import parser
from photofinish.cli.printing import Done, print_results, sections_of, succeeded
from photofinish.cli.sweep_file import read_sweep
from photofinish.errors import InputError, RowFailure
from photofinish.measure.options import deadline_after
from photofinish.processes import torchrun
from photofinish.report.markdown import report
from photofinish.report.sections import sections
from photofinish.request import Destination, Request
from photofinish.results.writer import ResultFile, open_result_file
from photofinish.runs.early_refusals import refuse_early
from photofinish.runs.row_limit import planned_lines, refuse_too_many
from photofinish.runs.server import start_server
from photofinish.scenarios.table import BY_COMMAND
from photofinish.storage import cache
from photofinish.storage.paths import shortest


@dataclass(frozen=True)
class _Entry:
    args: argparse.Namespace
    request: Request
    file: ResultFile
    # The entries of a command share its time budget.
    deadline: float = math.inf

    @property
    def estimates(self) -> bool:
        return self.args.command == "estimate"


def measure(args: argparse.Namespace) -> int:
    if args.time_budget and args.ray:
        raise InputError("--time-budget is for a run on one machine; leave it or --ray out")
    deadline, entries = deadline_after(args.time_budget), _entries(args)
    requests = list(map(parser.request_of, entries))
    if args.dry_run:
        return _list(entries, requests)
    # The nodes of a cluster may have files and plug-ins that this machine lacks.
    refuse_early([] if args.ray else requests)
    refuse_too_many(
        [each for each, e in zip(requests, entries, strict=True) if e.command != "estimate"]
    )
    if ranks := torchrun.world_size():
        if args.ray or not BY_COMMAND[args.command].follow_order:
            able = " or ".join(each.command for each in BY_COMMAND.values() if each.follow_order)
            raise InputError(f"only `photofinish {able}` runs under torchrun, and without --ray")
        requests = [replace(requests[0], processes=requests[0].processes or (ranks,))]
    if torchrun.rank():
        with start_server(args.verbose) as server:
            from photofinish.runs.torchrun_follower import follow

            follow(requests[0], server)
        return 0
    with torchrun.leading(), contextlib.ExitStack() as stack:
        files: dict[Path | None, ResultFile] = {}
        for out in dict.fromkeys(each.out and each.out.resolve() for each in entries):
            opened = open_result_file(out, resume=args.resume, overwrite=args.overwrite)
            files[out] = stack.enter_context(opened)
            if args.resume:
                print(f"Resuming {shortest(files[out].path)}", file=sys.stderr)
        work = []
        for each, request in zip(entries, requests, strict=True):
            file = files[each.out and each.out.resolve()]
            file.limits, each.details = file.limits.with_options(vars(each)), args.details
            limited = dataclasses.replace(request, limits=file.limits.typed_values)
            work.append(_Entry(each, limited, file, deadline))
        finished = (
            _run_on_ray(work, args.ray, args.verbose) if args.ray else _run_here(work, args.verbose)
        )
        return print_results(
            stack.enter_context(contextlib.closing(finished)), list(files.values()), args.details
        )


def estimate(args: argparse.Namespace) -> int:
    refuse_early([parser.request_of(args)])
    with (
        cache.scratch() as folder,
        open_result_file(
            args.out or folder / "estimates.json", overwrite=args.overwrite, resumable=False
        ) as file,
    ):
        for done in _run_here([_Entry(args, parser.request_of(args), file)], args.verbose):
            print(report(sections_of(*done)), flush=True)
    return 0 if all(map(succeeded, sections(file.results))) else 1


def _entries(args: argparse.Namespace) -> list[argparse.Namespace]:
    if not vars(args).get("config"):
        if vars(args).get("only"):
            raise InputError("--only chooses among the entries of a sweep file; add --config")
        return [args]
    if args.models:
        raise InputError("with --config, the file names the models; choose among them with --only")
    usual = vars(parser.parser().parse_args(["run"]))
    given = {key: value for key, value in vars(args).items() if value != usual[key]}
    return read_sweep(args.config, given, args.only)


def _list(entries: Sequence[argparse.Namespace], requests: Sequence[Request]) -> int:
    from photofinish.runs import dry_run

    pairs = [pair for pair in zip(entries, requests, strict=True) if pair[0].command != "estimate"]
    planned = planned_lines([request for _, request in pairs])
    lines = {
        (each.out, line): line
        for (each, _), own in zip(pairs, planned, strict=True)
        for line in own
    }
    print(dry_run.table(list(lines.values())), flush=True)
    estimates = len(entries) - len(pairs)
    left = f", and {estimates} sweep(s) of estimates" if estimates else ""
    print(f"{len(lines):,} rows{left}", file=sys.stderr)
    return 0


def _run_here(work: Sequence[_Entry], verbose: bool) -> Generator[Done, None, None]:
    """Runs the entries on this machine.

    All their names are checked first, and after that one that fails does not stop the others.
    """
    with start_server(verbose) as server, server.until(work[0].deadline):
        # Imported while the server imports its own, and never for a report.
        from photofinish.runs import estimates, run

        if len(work) > 1:
            on_cpu = (
                replace(e.request, devices=("cpu",)) if e.estimates else e.request for e in work
            )
            machines = (run.check(request, server)[2] for request in on_cpu)
            with run.in_time(server, work[0].deadline, "any model"):
                checked = list(zip((each.file for each in work), machines, strict=True))
            for file, machine in sorted(checked, key=lambda pair: not pair[1].gpu):
                file.set_machine(machine)
        refused = []
        for index, each in enumerate(work):
            if each.estimates:
                destination = parser.applied(Destination(), each.args)
                models = estimates.estimate(each.request, destination, server, each.file)
            else:
                share = len(each.request.models) / sum(len(e.request.models) for e in work[index:])
                options = replace(parser.measure_options_of(each.args), deadline=each.deadline)
                models = run.run(each.request, options.with_share_of_time(share), server, each.file)
            try:
                yield from ((each.file, *done) for done in models)
            except (InputError, RowFailure) as error:
                refused.append(error)
                if len(work) > 1:
                    print(f"Going on after: {error}", file=sys.stderr)
        if refused:
            raise refused[0]


def _run_on_ray(work: Sequence[_Entry], address: str, verbose: bool) -> Generator[Done, None, None]:
    """Runs the entries on a cluster. Estimates need none, so they are made on this machine."""
    from photofinish.cluster.connection import connected

    here, there = ([each for each in work if each.estimates == side] for side in (True, False))
    if {each.file for each in here} & {each.file for each in there}:
        raise InputError(
            "with --ray, estimates are made on this machine; give them their own `out`"
        )
    runs = [(each.request, parser.measure_options_of(each.args), each.file) for each in there]
    with connected(address, verbose) as environment:
        from photofinish.cluster.sweep import spread

        yield from spread(runs, environment, verbose)
    if here:
        yield from _run_here(here, verbose)
