"""Puts the rows of a group in the one order that the verdict, the charts and the tables share."""

import itertools
import math

from photofinish.report.sections import RowGroup, Section
from photofinish.results import ranking
from photofinish.results.schema import Row


def ranked(section: Section, group: RowGroup) -> list[Row]:
    """Returns the leaders, then the rows that would lead without them, and so on.

    The rows that cannot win come last, the fastest first. Rows that a time budget left out are
    not among them.
    """
    found: list[Row] = []
    rest, leaders = [row for row in group.rows if not row.left_out], group.leaders
    while leaders:
        found += leaders
        placed = {row.id for row in leaders}
        rest = [row for row in rest if row.id not in placed]
        leaders = ranking.leaders(rest, group.finals, section.limits)
    return found + sorted(rest, key=_median_ms)


def defies_figures(section: Section, group: RowGroup) -> bool:
    """Tells whether a row that can win stands below one with a longer time or a lower speed-up."""
    rows = [row for row in ranked(section, group) if not section.why_unsound(row)]
    return any(
        _median_ms(below) < _median_ms(above)
        or (above.speedup and below.speedup and below.speedup.value > above.speedup.value)
        for above, below in itertools.pairwise(rows)
    )


def _median_ms(row: Row) -> float:
    return row.latency_ms.median if row.latency_ms else math.inf
