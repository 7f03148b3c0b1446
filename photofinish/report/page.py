"""Renders the report as one HTML file that needs no network, or as a fragment for a notebook."""

import functools
from collections.abc import Sequence
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from photofinish.report import (
    charts,
    conclusions,
    estimates,
    launches,
    machines,
    page_notes,
    page_tables,
    samples,
    setting,
    step_charts,
    verdict,
)
from photofinish.report.disturbances import warnings
from photofinish.report.order import RankedSection
from photofinish.report.sections import Section
from photofinish.report.terms import terms
from photofinish.report.text import counted, listed
from photofinish.report.views import answer_of, has_winner, table_view

# Doubts that have more characters than this start folded, so that they do not outweigh the answer.
MAX_UNFOLDED = 240


def page(sections: Sequence[Section]) -> str:
    ranked = [RankedSection.of(each) for each in sections if not table_view(each)]
    return _render(
        "page.html.j2",
        ranked=ranked,
        answered=[each for each in sections if answer_of(each)],
        unranked=[each for each in sections if not has_winner(each)],
        models=dict.fromkeys(each.model for each in sections),
        comparisons=machines.comparisons(ranked),
        errors=estimates.across(sections),
        first_marked=next(filter(launches.marked_rows, ranked), None),
        terms=terms(ranked),
        plotly=get_plotlyjs(),
    )


def fragment(sections: Sequence[Section]) -> str:
    return _render("notebook.html.j2", sections=list(map(RankedSection.of, sections)))


def _render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(**values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals |= {"charts": charts, "step_charts": step_charts, "tables": page_tables}
    environment.globals |= {"conclusions": conclusions, "notes": page_notes, "setting": setting}
    environment.globals |= {"verdict": verdict, "table_view": table_view, "warnings": warnings}
    environment.globals |= {"launches": launches, "samples": samples, "MAX_UNFOLDED": MAX_UNFOLDED}
    environment.globals |= {"answer_of": answer_of}
    environment.filters |= {"counted": counted, "listed": listed}
    return environment
