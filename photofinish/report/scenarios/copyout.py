"""The tables of copy-out rows: a line for each layout and a column for each method."""

from collections.abc import Callable, Iterator

from photofinish.report.plotting import Chart, axis_of, chart_of, colours_of, named_axis, plain
from photofinish.report.scenarios.view import TableView
from photofinish.report.sections import Section
from photofinish.report.tables import status_text
from photofinish.report.text import Table, figure, filled, listed, percent
from photofinish.results.schema import Row

LINE_HEIGHT = 22


def facts(section: Section) -> dict[str, object]:
    return {"Bytes": "each counts once, though it is read and written; a GB is a billion"}


def tables(section: Section) -> list[Table]:
    def lines(cell: Callable[[Row], str], judged: bool = False) -> list[dict[str, str]]:
        methods = dict.fromkeys((row.name for row in section.rows), "")
        return [
            {"layout": _layout(section, group.rows[0])}
            | methods
            | {
                row.name: cell(row) if row.status == "ok" else status_text(row)
                for row in group.rows
            }
            | {"fastest": listed(r.name for r in group.leaders) if judged and group.leaders else ""}
            for group in section.groups
        ]

    times = "GPU ms / CPU ms" if any(row.gpu_ms for row in section.rows) else "CPU ms"
    interval = " (95% interval)" if section.has_intervals else ""
    return [
        *filled(f"GB/s, and share of a plain copy{interval}", lines(_rate, judged=True)),
        *filled(f"{times} for one copy-out", lines(_times)),
    ]


def remarks(section: Section) -> Iterator[str]:
    faults = (row for row in section.rows if row.status != "ok")
    yield from dict.fromkeys(
        f"{section.label(row)}, {status_text(row)}: {row.reason}" for row in faults
    )
    if any(len(group.leaders) > 1 for group in section.groups):
        yield "Where several methods are the fastest, they are too close to call."


def charts(section: Section) -> list[Chart]:
    colours, traces = colours_of(section), []
    for label, colour in colours.items():
        rows = [r for r in section.rows if section.label(r) == label and r.status == "ok"]
        trace = {
            "x": [row.gb_per_s for row in rows],
            "y": [plain(row.group_label) for row in rows],
            "name": plain(label),
            "mode": "markers",
            "marker": {"color": colour, "size": 10},
        }
        if rows:
            traces.append(trace)
    rates, layouts = axis_of("GB/s", rangemode="tozero"), named_axis() | {"autorange": "reversed"}
    chart = chart_of("Copy-out by method", traces, rates, layouts, legend=True)
    chart["layout"]["height"] += LINE_HEIGHT * max(len(section.groups) - 8, 0)
    return [chart] if traces else []


def _layout(section: Section, row: Row) -> str:
    return f"{row.group_label} ({row.device})" if len(section.devices) > 1 else row.group_label


def _rate(row: Row) -> str:
    rate, share = figure(row.gb_per_s or 0), None if row.is_baseline else row.speedup
    return f"{rate}, {percent(share, 1)}" if share else rate


def _times(row: Row) -> str:
    return " / ".join(figure(each) for each in (row.gpu_ms, row.cpu_ms) if each)


VIEW = TableView(
    title="copy-outs",
    facts=facts,
    tables=tables,
    remarks=remarks,
    charts=charts,
    row_options=("parameters", "world_sizes", "dtypes", "totals_gb"),
)
