"""The layout, axes, colours and labels that all charts share."""

import html
import itertools
from collections.abc import Sequence
from typing import Any

from photofinish.report.sections import Section
from photofinish.report.text import one_line
from photofinish.results.schema import Row

Chart = dict[str, Any]
COLOURS = (
    *("#6b7280", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00"),
    *("#56b4e9", "#7b3294", "#8c6d31", "#b2182b", "#7f9f00", "#003f5c"),
)


def chart_of(title: str, data: list[Any], x: Chart, y: Chart, legend: bool = False) -> Chart:
    lines = len(data[0]["y"]) if data and data[0].get("type") == "bar" else len(data)
    layout = {
        "xaxis": x,
        "yaxis": y,
        "showlegend": legend,
        "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
        "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
        "height": 300 + (12 * lines if legend else 22 * max(lines - 8, 0)),
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "hoverlabel": {"namelength": -1},
        # Dragging is off, so that a finger on a chart scrolls the page.
        "dragmode": False,
    }
    return {"title": title, "data": data, "layout": layout}


def axis_of(title: str, **settings: object) -> Chart:
    return {"title": {"text": title, "standoff": 8}, "automargin": True, **settings}


def named_axis() -> Chart:
    return {"type": "category", "automargin": True, "ticksuffix": " "}


def sizes_axis(rows: Sequence[Row]) -> Chart:
    return axis_of("batch size", type="log", tickvals=sorted({row.batch_size for row in rows}))


def colours_of(section: Section) -> dict[str, str]:
    return dict(zip(section.labels, itertools.cycle(COLOURS)))


def label_of(section: Section, row: Row) -> str:
    return f"{plain(row.name)} †" if section.why_unsound(row) else plain(row.name)


def plain(words: str) -> str:
    """Escapes text for a label, in which Plotly would read HTML tags."""
    return html.escape(one_line(words), quote=False)
