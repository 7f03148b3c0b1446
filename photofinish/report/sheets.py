"""Scenarios that have no winner to deploy, and are shown as plain tables and charts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from photofinish.report import copyout, estimates, step_charts
from photofinish.report.plotting import Chart
from photofinish.report.sections import Section
from photofinish.report.text import Table


@dataclass(frozen=True)
class Sheet:
    facts: Callable[[Section], Mapping[str, object]]
    tables: Callable[[Section], list[Table]]
    remarks: Callable[[Section], Iterator[str]]
    charts: Callable[[Section], list[Chart]]


SHEETS = {
    "estimate": Sheet(
        estimates.facts, estimates.tables, estimates.remarks, step_charts.for_estimates
    ),
    "copyout": Sheet(copyout.facts, copyout.tables, copyout.remarks, copyout.charts),
}


def sheet_of(section: Section) -> Sheet:
    return SHEETS[section.rows[0].scenario]
