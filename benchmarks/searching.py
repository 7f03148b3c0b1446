"""Helpers that give the capacity benchmarks a result file's search, with its instances."""

import argparse
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

from photofinish.cli import parser
from photofinish.report.pick import PickOptions, pick
from photofinish.report.sections import sections
from photofinish.report.views import one_model
from photofinish.results.schema import Row, read_results
from photofinish.results.writer import open_result_file
from photofinish.runs.run import run
from photofinish.runs.server import start_server
from photofinish.scenarios.capacity import load, search
from photofinish.scenarios.capacity.pool import Pool
from photofinish.scenarios.capacity.rows import setting_of
from photofinish.scenarios.scenario import FirstStage
from photofinish.storage import cache

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def file_parser(about: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=about)
    made.add_argument("reviews", help="the labelled sentences")
    made.add_argument("results", type=Path, help="the result file of benchmarks.capacity")
    return made


def winner_of(path: Path) -> Row:
    return pick(one_model(sections(read_results(path)), {}), PickOptions()).row


@contextlib.contextmanager
def pool_of(found: search.Search, row: Row) -> Iterator[Pool]:
    """Starts a capacity row's instances, and warms them up."""
    source = next(each for each in found.sound if each.id == row.based_on)
    with found.exports.pool(source, setting_of(row)) as pool:
        load.profile(pool, setting_of(row), found.goal.trial_s)
        yield pool


def instead_of_searching(
    model: str,
    then: Callable[[search.Search], None],
    results: Path | None = None,
    **options: object,
) -> None:
    """Runs the first stage of `photofinish capacity`, and hands over the search unstarted.

    It takes what rows it can from `results`, and leaves that file as it is.
    """
    args = parser.from_keywords("capacity", [model], options)

    def hand_over(first: FirstStage) -> None:
        then(search.Search(first, first.rows[0]))

    with cache.scratch() as folder, start_server() as server:
        if results:
            (folder / "rows.json").write_bytes(results.read_bytes())
        with (
            open_result_file(folder / "rows.json", resume=True) as file,
            mock.patch.object(search, "measure", hand_over),
        ):
            measure_options = dataclasses.replace(parser.measure_options_of(args), final_pairs=0)
            list(run(parser.request_of(args), measure_options, server, file))
