"""Builds the charts of a section as Plotly figures."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from photofinish.report import step_charts
from photofinish.report.plotting import (
    COLOURS,
    Chart,
    axis_of,
    chart_of,
    colours_of,
    label_of,
    named_axis,
    plain,
    sizes_axis,
)
from photofinish.report.sections import RowGroup, Section, eligible_variant
from photofinish.report.tables import peak_mb
from photofinish.report.views import ranked_view
from photofinish.results.intervals import has_width
from photofinish.results.schema import Row

MAX_OUTLIERS = 12


def group_charts(section: Section, group: RowGroup) -> list[Chart]:
    """Returns the charts of one device and batch size."""
    rows = [row for row in group.rows if row.latency_ms]
    makers = [_speedups, _distributions]
    if ranked_view(section).scored:
        makers.insert(1, _trade_off)
    found = [*(make(section, rows) for make in makers), *step_charts.group_charts(section, rows)]
    return [chart for chart in found if chart["data"]]


def size_charts(section: Section) -> list[Chart]:
    throughput = _by_size(section, "Throughput", "samples per second", lambda row: row.throughput)
    for search in section.searches:
        sizes, rates = zip(*((p.batch_size, p.throughput) for p in search.probes), strict=True)
        line = {"color": COLOURS[0], "dash": "dot"}
        name = plain(f"search on {search.device}")
        throughput["data"].append({"x": sizes, "y": rates, "name": name, "line": line})
        throughput["layout"]["xaxis"]["tickvals"] = None
    memory = _by_size(section, "Peak memory", "MB above the idle process", peak_mb)
    decode = _by_size(section, "Decode", "tokens per second", lambda row: row.decode_tokens_per_s)
    prefill = _by_size(section, "Prefill", "ms to the first token", lambda row: row.ttft_ms)
    return [chart for chart in (decode, prefill, throughput, memory) if chart["data"]]


def machines_chart(sections: Sequence[Section]) -> Chart:
    """Charts the best throughput on each machine. All sections must be of one model."""
    traces = []
    for section, device in ((each, device) for each in sections for device in each.devices):
        best = [g.leaders[0] for g in section.groups if g.leaders and g.rows[0].device == device]
        where = f", {section.rows[0].machine}" if section.one_of_several_machines else ""
        trace = {
            "x": [row.batch_size for row in best],
            "y": [row.throughput for row in best],
            "text": [plain(row.name) for row in best],
            "name": plain(f"{section.hardware(device)} ({section.source}{where})"),
            "mode": "lines+markers",
        }
        traces.append(trace)
    sizes = sizes_axis([row for section in sections for row in section.rows])
    name = replace(sections[0], one_of_several_machines=False).name
    title = f"{name}: the fastest {eligible_variant(sections)} on each machine"
    return chart_of(title, traces, sizes, axis_of("samples per second", type="log"), legend=True)


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Returns the (time, score) pairs whose score no faster pair reaches."""
    front: list[tuple[float, float]] = []
    for time, score in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or score > front[-1][1]:
            front.append((time, score))
    return front


def _speedups(section: Section, rows: Sequence[Row]) -> Chart:
    paired = sorted(((r.speedup, r) for r in rows if r.speedup), key=lambda pair: pair[0].value)
    colours = colours_of(section)
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": [label_of(section, row) for _, row in paired],
        "x": [speedup.value for speedup, _ in paired],
        "error_x": {
            "visible": section.has_intervals,
            "array": [speedup.high - speedup.value for speedup, _ in paired],
            "arrayminus": [speedup.value - speedup.low for speedup, _ in paired],
        },
        "marker": {
            "color": [colours[section.label(row)] for _, row in paired],
            "opacity": [0.35 if section.why_unsound(row) else 1 for _, row in paired],
        },
    }
    axis = axis_of("times the baseline's speed")
    title = "Speed-up, with its 95% interval" if section.has_intervals else "Speed-up"
    return chart_of(title, [trace] if paired else [], axis, named_axis())


def _trade_off(section: Section, rows: Sequence[Row]) -> Chart:
    criterion, colours = section.criterion, colours_of(section)
    scored = [
        (row, row.latency_ms.median, score)
        for row in rows
        if row.latency_ms and row.quality and (score := criterion.value(row.quality)) is not None
    ]
    sign = 1 if criterion.higher_is_better else -1
    front = pareto_front([(ms, sign * score) for row, ms, score in scored if row.status == "ok"])
    line = {
        "x": [ms for ms, _ in front],
        "y": [sign * score for _, score in front],
        "name": "Pareto front",
        "mode": "lines+markers",
        "marker": {"symbol": "circle-open", "size": 19},
        "line": {"shape": "hv", "dash": "dot", "color": "#111827", "width": 1},
    }
    points = [
        {
            "x": [ms],
            "y": [score],
            "name": label_of(section, row),
            "mode": "markers",
            "error_y": _error_bars(row, criterion.metric),
            "marker": {
                "size": 11,
                "color": colours[section.label(row)],
                "symbol": "x" if section.why_unsound(row) else "circle",
            },
        }
        for row, ms, score in scored
    ]
    latency = axis_of("ms per batch", rangemode="tozero")
    traces = [*points, line] if points else []
    title, axis = f"Latency against {criterion.title}", axis_of(plain(criterion.title))
    return chart_of(title, traces, latency, axis, legend=True)


def _error_bars(row: Row, metric: str | None) -> Chart:
    """Draws the interval of the metric's change, so that chance does not look like a difference."""
    score = row.quality.scores.get(metric) if row.quality and metric else None
    if not (score and (change := score.change) and has_width(change)) or row.is_baseline:
        return {"visible": False}
    unit = score.value / (1 + change.value) if score.relative else 1.0
    return {
        "array": [(change.high - change.value) * unit],
        "arrayminus": [(change.value - change.low) * unit],
        "thickness": 1,
    }


def _distributions(section: Section, rows: Sequence[Row]) -> Chart:
    colours = colours_of(section)
    traces = [
        {
            "type": "box",
            "orientation": "h",
            "boxpoints": "outliers",
            **_box(np.concatenate(row.latency_ms.rounds)),
            "y": [label_of(section, row)],
            "name": label_of(section, row),
            "marker": {"color": colours[section.label(row)], "size": 3},
            "line": {"width": 1.5},
        }
        for row in sorted(rows, key=lambda row: row.throughput or 0)
        if row.latency_ms and row.latency_ms.rounds
    ]
    axis = axis_of("ms per batch", rangemode="tozero")
    return chart_of("Latency of the timed calls", traces, axis, named_axis())


def _box(samples: np.ndarray) -> Chart:
    """Computes Tukey's box of all samples, and thins its outliers by rank so both extremes stay."""
    samples.sort()
    ranks = np.arange(count := len(samples))
    q1, median, q3 = np.interp(np.array([0.25, 0.5, 0.75]) * (count - 1), ranks, samples).tolist()
    inside = (samples >= q1 - 1.5 * (q3 - q1)) & (samples <= q3 + 1.5 * (q3 - q1))
    within, outliers = samples[inside], samples[~inside]
    kept = np.linspace(0, len(outliers) - 1, min(len(outliers), MAX_OUTLIERS)).round().astype(int)
    # Plotly draws no box for an empty sample, so the median is added. It is not drawn as a point.
    figures = {"q1": q1, "median": median, "q3": q3, "x": [median, *outliers[kept].tolist()]}
    figures |= {"lowerfence": float(within[0]), "upperfence": float(within[-1])}
    return {key: [value] for key, value in figures.items()}


def _by_size(
    section: Section, title: str, unit: str, value: Callable[[Row], float | None]
) -> Chart:
    lines = defaultdict(list)
    for row in (row for row in section.rows if value(row)):
        lines[section.label(row)].append(row)
    colours = colours_of(section)
    traces = [
        {
            "x": [row.batch_size for row in rows],
            "y": [value(row) for row in rows],
            "name": plain(label),
            "mode": "lines+markers",
            "line": {"color": colours[label]},
            "marker": {
                "symbol": ["x" if section.why_unsound(r) else "circle" for r in rows],
                "size": 8,
            },
        }
        for label, rows in lines.items()
    ]
    axis = axis_of(unit, rangemode="tozero")
    return chart_of(
        f"{title} against batch size", traces, sizes_axis(section.rows), axis, legend=True
    )
