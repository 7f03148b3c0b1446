"""The layout, axes, colours and labels that all charts share."""

import html
import itertools
import re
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
# These heights are in pixels.
PLOT_HEIGHT, BAR_HEIGHT, LINE_HEIGHT = 260, 24, 16
NAMES_THAT_FIT = 8
MAX_LABEL_LENGTH = 27


def chart_of(title: str, data: list[Any], x: Chart, y: Chart, legend: bool = False) -> Chart:
    """Lays out a chart, with room for its legend and for names that take several lines."""
    height = PLOT_HEIGHT
    if y.get("type") == "category":
        names = list(dict.fromkeys(name for trace in data for name in trace["y"]))
        labels = [_wrapped(name) for name in names]
        y = y | {"categoryarray": names, "tickvals": names, "ticktext": labels}
        y |= {"autorange": False, "range": [len(names) - 0.5, -0.5]}
        breaks = max((label.count("<br>") for label in labels), default=0)
        height += LINE_HEIGHT * breaks * max(len(names) - NAMES_THAT_FIT // 2, 0)
    if legend:
        height += LINE_HEIGHT * sum(trace.get("showlegend", True) for trace in data)
    layout = {
        "xaxis": x,
        "yaxis": y,
        "showlegend": legend,
        "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
        "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
        "height": height,
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "hoverlabel": {"namelength": -1},
        # Dragging is off, so that a finger on a chart scrolls the page.
        "dragmode": False,
    }
    return {"title": title, "data": data, "layout": layout}


def with_room_for(chart: Chart, bars: int) -> Chart:
    """Makes a chart taller if it has more bars or boxes than fit."""
    height = chart["layout"]["height"] + BAR_HEIGHT * max(bars - NAMES_THAT_FIT, 0)
    return chart | {"layout": chart["layout"] | {"height": height}}


def axis_of(title: str, **settings: object) -> Chart:
    numbers = {"exponentformat": "none", "separatethousands": True, "minorloglabels": "complete"}
    if settings.get("type") == "log":
        numbers["nticks"] = 4
    return {"title": {"text": title, "standoff": 8}, "automargin": True, **numbers, **settings}


def named_axis() -> Chart:
    """Returns an axis of names, which run from the top down in the order of the chart's data."""
    return {"type": "category", "automargin": True, "ticklabelstandoff": 4}


def sizes_axis(rows: Sequence[Row]) -> Chart:
    return axis_of("batch size", type="log", tickvals=sorted({row.batch_size for row in rows}))


def colours_of(section: Section) -> dict[str, str]:
    return dict(zip(section.labels, itertools.cycle(COLOURS)))


def label_of(section: Section, row: Row) -> str:
    return f"{plain(row.name)} †" if section.why_unsound(row) else plain(row.name)


def plain(words: str) -> str:
    """Escapes text for a label, in which Plotly would read HTML tags."""
    return html.escape(one_line(words), quote=False)


def _wrapped(name: str) -> str:
    """Breaks a long name between its parts, so that a phone has room for the plot."""
    lines = [""]
    for word in re.split(r"(?<=, )|(?<=\+)|(?= pruned )", name):
        if lines[-1] and len(lines[-1] + word.rstrip()) > MAX_LABEL_LENGTH:
            lines.append("")
        lines[-1] += word
    return "<br>".join(lines)
