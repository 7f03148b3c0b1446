"""Helpers that plan jobs, measure rows, and print a table of targets for every benchmark."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tabulate import tabulate

from photofinish.measure.jobs import Job
from photofinish.measure.options import MeasureOptions
from photofinish.processes.worker import ForkServer
from photofinish.request import TOKENS, Request
from photofinish.results.schema import Results
from photofinish.results.writer import open_result_file
from photofinish.runs.run import check, jobs_for, run
from photofinish.storage import cache


def fixed_shape(model: str) -> tuple[int, ...] | None:
    """Return the `input_shape` that gives a built-in model the one shape of a plain script."""
    return (TOKENS,) if model == "bert" else None


def device_parser(about: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser


@contextlib.contextmanager
def planned(server: ForkServer, request: Request) -> Iterator[list[Job]]:
    """Prepare the request's one model and yield its jobs, without measuring them."""
    (name,), devices, machine = check(request, server)
    with cache.scratch() as folder:
        yield jobs_for(name, request, devices, machine, server, folder)


def measured(
    server: ForkServer,
    request: Request | list[Request],
    out: Path | None = None,
    finals: bool = True,
    rounds: int | None = None,
    **more: Any,
) -> Results:
    """Run one request or several. Further keywords are fields of `MeasureOptions`."""
    with (
        cache.scratch() as folder,
        open_result_file(out or folder / "rows.json", overwrite=True) as file,
    ):
        measure_options = MeasureOptions(
            min_rounds=rounds, final_pairs=None if finals else 0, **more
        )
        for each in request if isinstance(request, list) else [request]:
            list(run(each, measure_options, server, file))
        return file.results


def finish(headers: Sequence[str], lines: Sequence[Sequence[object]]) -> NoReturn:
    """Print the table and exit. The last item of each line says whether it met its target."""
    shown = [[*line[:-1], "met" if line[-1] else "MISSED"] for line in lines]
    print(tabulate(shown, [*headers, "target"], "pipe", disable_numparse=True))
    sys.exit(0 if all(line[-1] for line in lines) else 1)
