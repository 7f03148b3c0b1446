"""What a scenario's file gives to every kind of report."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from photofinish.report.plotting import Chart
from photofinish.report.sections import Section
from photofinish.report.text import Table
from photofinish.results.schema import Quality, Row


@dataclass(frozen=True, kw_only=True)
class RankedView:
    """A scenario with a winner. `timings` and `quality` give tables in markdown.

    `units` are what a million are priced of, and `scored` what quality is counted in. `score`
    names the figure that `value` gives. The first of `objectives` is the usual one. A call has
    `compared_times` that can regress, and is `whole` if its samples wait for it together.
    """

    timings: Callable[[Section], list[str]]
    quality: Callable[[Section], str]
    score: str
    value: Callable[[Quality], float | None]
    units: str
    scored: str | None = "example"
    objectives: tuple[str, ...] = ("latency", "throughput")
    compared_times: int = 1
    whole: bool = False
    exports: bool = False
    facts: Callable[[Section], Mapping[str, object]] = lambda _: {}
    doubts: Callable[[Row], Iterable[str]] = lambda _: ()
    rate: Callable[[Row], str | None] = lambda _: None


@dataclass(frozen=True, kw_only=True)
class TableView:
    """A scenario with no winner to deploy, shown as plain tables and charts."""

    facts: Callable[[Section], Mapping[str, object]]
    tables: Callable[[Section], list[Table]]
    remarks: Callable[[Section], Iterable[str]]
    charts: Callable[[Section], list[Chart]]
