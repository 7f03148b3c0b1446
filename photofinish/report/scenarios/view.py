"""The two kinds of view, through which a scenario tells every report how to show its rows."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from photofinish.report.plotting import Chart
from photofinish.report.sections import RowGroup, Section
from photofinish.report.text import Table, figure
from photofinish.results.schema import Quality, Row


@dataclass(frozen=True)
class Quantity:
    """A figure of each row, for the tables that a run prints. `best` gives the rows in bold.

    Where width is scarce, the heading is `short`, and an `optional` quantity is left out.
    """

    title: str
    value: Callable[[Row], float | None]
    show: Callable[[float], str] = figure
    best: Callable[[RowGroup], list[Row]] = lambda _: []
    short: str | None = None
    optional: bool = False


@dataclass(frozen=True, kw_only=True)
class RankedView:
    """The view of a scenario whose rows have a winner that `pick` can choose."""

    # These return the tables of times and of quality, in markdown.
    timings: Callable[[Section], list[str]]
    quality: Callable[[Section], str]
    # This says in markdown why the usual score is missing or does not decide.
    quality_note: Callable[[Section], str | None] = lambda _: None
    # A run prints the times under this title, then these rates, and perhaps the bottleneck.
    time_title: str = "Inference time"
    rates: tuple[Quantity, ...] = ()
    names_bottleneck: bool = False
    # Reports fall back on this score for a row that has no metric.
    score_title: str
    score_value: Callable[[Quality], float | None] = lambda _: None
    # Costs are given for a million of these units.
    units: str
    # Quality is scored on items of this kind, or on none. With fewer than `min_scored` of them,
    # the winner's score is doubted, and `more_data` is the advice.
    scored: str | None = "example"
    min_scored: int = 0
    more_data: str = "give more"
    # `pick` uses the first objective unless the user names another.
    objectives: tuple[str, ...] = ("latency", "throughput")
    # `compare` tests this many times of each row.
    compared_times: int = 1
    # If true, every sample waits for the whole call, so times are not divided by the batch size.
    end_to_end: bool = False
    # If true, `pick --export` can write the winner out.
    exports: bool = False
    # These options of a request decide which rows a model gets, beside those of every scenario.
    row_options: tuple[str, ...] = ()
    # These add to a section's facts, to the winner's doubts and to the verdict's speed.
    facts: Callable[[Section], Mapping[str, object]] = lambda _: {}
    doubts: Callable[[Row], Iterable[str]] = lambda _: ()
    rate: Callable[[Row], str | None] = lambda _: None


@dataclass(frozen=True, kw_only=True)
class Answer:
    """How a scenario with tables of its own words its winner, which has the highest throughput."""

    # This gives the paragraphs that stand above the tables.
    verdict: Callable[[Section], list[str]]
    # This gives the sentences on a picked row, for the traffic that the user expects, if any.
    findings: Callable[[Section, Row, float | None], list[str]]
    doubts: Callable[[Row], Iterable[str]]


@dataclass(frozen=True, kw_only=True)
class TableView:
    """The view of a scenario that has its own tables and charts. Without an `answer`, no row wins.

    `title` names its rows in the plural. `row_options` is as in `RankedView`.
    """

    title: str
    facts: Callable[[Section], Mapping[str, object]]
    tables: Callable[[Section], list[Table]]
    remarks: Callable[[Section], Iterable[str]]
    charts: Callable[[Section], list[Chart]]
    row_options: tuple[str, ...] = ()
    answer: Answer | None = None
