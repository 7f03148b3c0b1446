"""Renders the report as one HTML file that needs no network, or as a fragment for a notebook."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from photofinish.report import charts, conclusions, estimates, metrics, setting, steps
from photofinish.report.disturbances import warnings
from photofinish.report.pick import Pick, PickOptions, describe, pick
from photofinish.report.records import records
from photofinish.report.sections import Section
from photofinish.report.text import duration, figure, ratio
from photofinish.report.views import ranked_view, table_view
from photofinish.results.intervals import has_width
from photofinish.results.schema import PHASES, Row

# A column has a record's key, a heading, and a function that formats its values.
Column = tuple[str, str, Callable[[Any], str]]
Cell = tuple[Any, str]
BEFORE_METRICS: tuple[Column, ...] = (
    ("device", "device", str),
    ("batch_size", "batch", str),
    ("median_ms", "median ms", figure),
    ("mean_ms", "mean ms", figure),
    ("p99_ms", "p99 ms", figure),
    ("throughput", "samples/s", figure),
    ("speedup", "speed-up", lambda value: f"{figure(value)}×"),
    ("ttft_ms", "first token ms", figure),
    ("prefill_tokens_per_s", "prefill tokens/s", figure),
    ("prefill_share", "of compute ceiling", "{:.1%}".format),
    ("token_ms", "ms a token", figure),
    ("token_p99_ms", "its p99", figure),
    ("decode_tokens_per_s", "decode tokens/s", figure),
    ("decode_share", "of bandwidth ceiling", "{:.1%}".format),
    ("tokens_per_s", "tokens/s", figure),
    *((f"{name}_ms", f"{name} ms", figure) for name in PHASES),
    ("epoch_s", "an epoch", duration),
    ("cost_per_epoch", "cost an epoch", figure),
    ("mfu", "MFU", "{:.1%}".format),
    ("bound", "bound by", str),
    ("process_peak_mb", "peak MB above idle", figure),
    ("max_allocated_mb", "allocated MB", figure),
    ("kv_cache_mb", "KV cache MB", figure),
)
AFTER_METRICS: tuple[Column, ...] = (
    ("agreement", "agreement", "{:.1%}".format),
    ("cosine", "cosine", "{:.4f}".format),
    ("output_error", "output error", "{:.2g}".format),
    ("energy_j", "mJ a sample", lambda joules: figure(joules * 1e3)),
    ("joules_per_token", "J a token", figure),
    ("cost_per_million", "cost a million", figure),
)


def page(sections: Sequence[Section]) -> str:
    by_model = defaultdict(list)
    for section in (each for each in sections if not table_view(each)):
        first = section.rows[0]
        by_model[first.model, first.setting, str(first.params.get("input_shapes"))].append(section)
    return _render(
        "page.html.j2",
        sections,
        models=dict.fromkeys(each.model for each in sections),
        machines=[charts.machines_chart(each) for each in by_model.values() if len(each) > 1],
        plotly=get_plotlyjs(),
    )


def fragment(sections: Sequence[Section]) -> str:
    return _render("notebook.html.j2", sections)


def _render(template: str, sections: Sequence[Section], **values: object) -> str:
    return _environment().get_template(template).render(sections=sections, **values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals |= {"charts": charts, "conclusions": conclusions, "setting": setting}
    environment.globals |= {"picks": _picks, "table": _table, "describe": describe}
    environment.globals |= {"estimates": estimates, "steps": steps, "table_view": table_view}
    environment.globals |= {"ranked_view": ranked_view, "warnings": warnings}
    environment.filters["figure"] = figure
    return environment


def _picks(section: Section) -> list[Pick]:
    """Returns the pick for the usual objective, and for any other objective with another winner."""
    first, *others = (
        pick(section, PickOptions(objective=each)) for each in ranked_view(section).objectives
    )
    return [first, *(each for each in others if each.row != first.row)]


def _table(section: Section) -> dict[str, Any]:
    """Builds the table of every row. Columns with no value are left out.

    Each cell is a value to sort by and a text to show.
    """
    found = records([section])
    before, after = (
        [column for column in columns if any(record[column[0]] is not None for record in found)]
        for columns in (BEFORE_METRICS, AFTER_METRICS)
    )
    leaders = {row.id for group in section.groups for row in group.leaders}
    lines = []
    for row, record in zip(section.rows, found, strict=True):
        cells = {
            key: (record[key], "" if record[key] is None else show(record[key]))
            for key, _, show in (*before, *after)
        }
        if row.speedup and has_width(row.speedup):
            unpaired = "" if row.speedup.paired else " unpaired"
            cells["speedup"] = (row.speedup.value, ratio(row.speedup) + unpaired)
        figures = list(cells.values())
        figures[len(before) : len(before)] = [_metric_cell(row, name) for name in section.metrics]
        state = row.status if row.status != "ok" else section.state(row)
        kind = "leader" if row.id in leaders else "unsound" if section.why_unsound(row) else ""
        lines.append({"kind": kind, "cells": [(row.name,) * 2, (state,) * 2, *figures]})
    headings = [
        *(column[1] for column in before),
        *(score.title for score in section.metrics.values()),
        *(column[1] for column in after),
    ]
    return {"headings": ["variant", "state", *headings], "lines": lines}


def _metric_cell(row: Row, name: str) -> Cell:
    score = row.quality.scores.get(name) if row.quality else None
    return (score.value, metrics.value_text(score)) if score else (None, "")
