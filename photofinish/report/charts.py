"""Builds the charts of a section as Plotly figures."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from photofinish.report import launches
from photofinish.report.order import RankedSection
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
    with_room_for,
)
from photofinish.report.sections import RowGroup, Section
from photofinish.report.tables import peak_mb
from photofinish.report.text import figure
from photofinish.report.views import ranked_view
from photofinish.results.intervals import has_width
from photofinish.results.schema import Interval, Row

MAX_OUTLIERS = 12
PER_BATCH = "ms per batch"
# A character of a bar's text takes about this share of the narrowest plot's width.
CHARACTER_SHARE = 0.045


def group_charts(section: RankedSection, group: RowGroup) -> list[Chart]:
    """Returns the charts of one device and batch size, with their rows in ranking order."""
    rows, bound = section.timed(group), launches.launch_bound(group)
    if bound or not all(row.speedup for row in rows):
        found = [_times(section, rows, launches.MARK if bound else "")]
    else:
        found = [_speedups(section, rows)]
    if ranked_view(section).scored:
        found.append(_trade_off(section, rows))
    found.append(_distributions(section, rows))
    return [chart for chart in found if chart["data"]]


def size_charts(section: RankedSection) -> list[Chart]:
    """Returns the charts against batch size, unless only one size was measured."""
    if len({row.batch_size for row in section.rows}) == 1 and not section.searches:
        return []
    rows = [row for group in section.groups for row in section.ranked(group)]

    def chart(title: str, unit: str, value: Callable[[Row], float | None]) -> Chart:
        return _by_size(section, rows, title, unit, value)

    throughput = chart("Throughput", "samples per second", lambda row: row.throughput)
    for search in section.searches:
        sizes, rates = zip(*((p.batch_size, p.throughput) for p in search.probes), strict=True)
        line = {"color": COLOURS[0], "dash": "dot"}
        name = plain(f"search on {search.device}")
        throughput["data"].append({"x": sizes, "y": rates, "name": name, "line": line})
        throughput["layout"]["xaxis"]["tickvals"] = None
    memory = chart("Peak memory", "MB above the idle process", peak_mb)
    decode = chart("Decode", "tokens per second", lambda row: row.decode_tokens_per_s)
    prefill = chart("Prefill", "ms to the first token", lambda row: row.ttft_ms)
    return [each for each in (decode, prefill, throughput, memory) if each["data"]]


def pareto_front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Returns the (time, score) pairs whose score no faster pair reaches."""
    front: list[tuple[float, float]] = []
    for time, score in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or score > front[-1][1]:
            front.append((time, score))
    return front


def _speedups(section: Section, rows: Sequence[Row]) -> Chart:
    speedups = [row.speedup for row in rows if row.speedup]
    texts = [f"{figure(each.value)}×" for each in speedups]
    title = "Speed-up, with its 95% interval" if section.has_intervals else "Speed-up"
    return _bars(section, rows, speedups, texts, title, "times the baseline's speed")


def _times(section: Section, rows: Sequence[Row], mark: str) -> Chart:
    """Charts the times themselves, where speed-ups are missing or say more about the host."""
    medians = [row.latency_ms.median for row in rows if row.latency_ms]
    texts = [f"{figure(ms)} ms" for ms in medians]
    for at, row in enumerate(rows):
        if row.speedup and not row.is_baseline:
            texts[at] += f", {figure(row.speedup.value)}×{mark}"
    times = [Interval(value=ms, low=ms, high=ms) for ms in medians]
    return _bars(section, rows, times, texts, "Time of a call, where shorter is better", PER_BATCH)


def _bars(
    section: Section,
    rows: Sequence[Row],
    values: Sequence[Interval],
    texts: Sequence[str],
    title: str,
    unit: str,
) -> Chart:
    """Draws a bar for each row, with its interval and then its text at the end."""
    colours, names = colours_of(section), [label_of(section, row) for row in rows]
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": names,
        "x": [each.value for each in values],
        "error_x": {
            "visible": section.has_intervals and any(map(has_width, values)),
            "array": [each.high - each.value for each in values],
            "arrayminus": [each.value - each.low for each in values],
        },
        "marker": {
            "color": [colours[section.label(row)] for row in rows],
            "opacity": [0.35 if section.why_unsound(row) else 1 for row in rows],
        },
    }
    ends = [each.high for each in values]
    labels: Chart = {"x": ends, "y": names, "text": [f"  {text}" for text in texts], "mode": "text"}
    labels |= {"textposition": "middle right", "hoverinfo": "skip", "cliponaxis": False}
    # Each text needs a share of the axis beyond its bar.
    room = (
        end / (1 - min(len(t) * CHARACTER_SHARE, 0.7)) for end, t in zip(ends, texts, strict=True)
    )
    axis = axis_of(unit, range=[0, max(room, default=1)])
    chart = chart_of(title, [bars, labels] if rows else [], axis, named_axis())
    return with_room_for(chart, len(rows))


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
    latency = axis_of(PER_BATCH, rangemode="tozero")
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
        for row in rows
        if row.latency_ms and row.latency_ms.rounds
    ]
    axis = axis_of(PER_BATCH, rangemode="tozero")
    chart = chart_of("Latency of the timed calls", traces, axis, named_axis())
    return with_room_for(chart, len(traces))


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
    section: Section,
    measured: Sequence[Row],
    title: str,
    unit: str,
    value: Callable[[Row], float | None],
) -> Chart:
    lines = defaultdict(list)
    for row in filter(value, measured):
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
