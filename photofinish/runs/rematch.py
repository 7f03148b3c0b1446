"""Builds the rows of two result files again, and times them in fresh pairs of workers."""

import contextlib
import itertools
from collections.abc import Sequence

from photofinish.measure.finals import run_final
from photofinish.measure.options import MeasureOptions
from photofinish.measure.progress import Progress
from photofinish.processes.worker import ForkServer
from photofinish.request import Origin
from photofinish.results.schema import Interval, Row
from photofinish.runs.rebuild import rebuild
from photofinish.storage import cache


def rematch(
    pairs: Sequence[tuple[Row, Row]], origins: Sequence[Origin], count: int, server: ForkServer
) -> dict[str, Interval]:
    """Gives each new row's time divided by the old row's, by the new row's id."""
    ratios: dict[str, Interval] = {}
    running = [pair for pair in pairs if all(row.status == "ok" for row in pair)]
    groups = itertools.groupby(running, lambda pair: [(row.model, row.request) for row in pair])
    for _, group in groups:
        with contextlib.ExitStack() as stack:
            progress = stack.enter_context(contextlib.closing(Progress()))
            sides = [
                rebuild(rows, origin, server, stack.enter_context(cache.scratch()))[0]
                for rows, origin in zip(zip(*group, strict=True), origins, strict=True)
            ]
            for old, new in zip(*sides, strict=True):
                progress.note(f"Timing {new.row.name} at {new.row.group_label} again")
                ratios[new.row.id] = run_final(server, old, new, MeasureOptions(final_pairs=count))
    return ratios
