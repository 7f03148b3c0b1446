"""Puts the rows of a group in the one order that the verdict, the charts and the tables share."""

import functools
import itertools
import math
from dataclasses import fields

from photofinish.report.sections import RowGroup, Section
from photofinish.results import ranking
from photofinish.results.schema import Row


class RankedSection(Section):
    """A section that judges and ranks its rows once, since a page asks for both many times."""

    @classmethod
    def of(cls, section: Section) -> "RankedSection":
        return cls(**{each.name: getattr(section, each.name) for each in fields(section)})

    def ranked(self, group: RowGroup) -> list[Row]:
        """Returns the leaders, then the rows that would lead without them, and so on.

        The rows that cannot win come last, the fastest first. Rows that a time budget left out
        are not among them.
        """
        return self._orders[id(group)]

    def timed(self, group: RowGroup) -> list[Row]:
        return [row for row in self.ranked(group) if row.latency_ms]

    def defies_figures(self, group: RowGroup) -> bool:
        """Tells whether a row that can win is below one with a longer time or a lower speed-up."""
        rows = [row for row in self.ranked(group) if not self.why_unsound(row)]
        return any(
            _median_ms(below) < _median_ms(above)
            or (above.speedup and below.speedup and below.speedup.value > above.speedup.value)
            for above, below in itertools.pairwise(rows)
        )

    def why_unsound(self, row: Row) -> str | None:
        return self._unsound[id(row)]

    def state(self, row: Row) -> ranking.State:
        return self._states[id(row)]

    @functools.cached_property
    def _unsound(self) -> dict[int, str | None]:
        return {id(row): Section.why_unsound(self, row) for row in self.rows}

    @functools.cached_property
    def _states(self) -> dict[int, ranking.State]:
        return {id(row): Section.state(self, row) for row in self.rows}

    @functools.cached_property
    def _orders(self) -> dict[int, list[Row]]:
        return {id(group): self._order(group) for group in self.groups}

    def _order(self, group: RowGroup) -> list[Row]:
        found: list[Row] = []
        rest, leaders = [row for row in group.rows if not row.left_out], group.leaders
        while leaders:
            found += leaders
            placed = {row.id for row in leaders}
            rest = [row for row in rest if row.id not in placed]
            leaders = ranking.leaders(rest, group.finals, self.limits)
        return found + sorted(rest, key=_median_ms)


def _median_ms(row: Row) -> float:
    return row.latency_ms.median if row.latency_ms else math.inf
