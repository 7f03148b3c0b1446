"""Charts of what a step does: its phases, its memory, its roofline and the GPU's state."""

from collections.abc import Mapping, Sequence

from photofinish.report import estimates, steps
from photofinish.report.plotting import (
    COLOURS,
    Chart,
    axis_of,
    chart_of,
    colours_of,
    label_of,
    named_axis,
    plain,
    with_room_for,
)
from photofinish.report.sections import Section
from photofinish.results.schema import MB, PHASES, Row

# Each entry has a field of `Reading`, the chart's title, its unit, and the factor to that unit.
TELEMETRY = (
    ("utilization", "GPU utilization", "% of the time", 100),
    ("power_w", "Power", "W", 1),
    ("temperature_c", "Temperature", "°C", 1),
    ("clock_mhz", "Clock", "MHz", 1),
)


def group_charts(section: Section, rows: Sequence[Row]) -> list[Chart]:
    """Returns those step charts of one group's rows that have data."""
    phases = {label_of(section, row): row.phases_ms for row in rows if row.phases_ms}
    memory = {label_of(section, row): row for row in rows}
    found = [
        _stacked("The step's phases", phases, {name: name for name in PHASES}, "ms"),
        memory_parts(memory),
        _roofline(section, rows),
        *(_over_time(section, rows, *each) for each in TELEMETRY),
    ]
    return [chart for chart in found if chart["data"]]


def memory_parts(rows: Mapping[str, Row]) -> Chart:
    bars = {
        name: {key: size / MB for key, size in row.estimate_bytes.items()}
        for name, row in rows.items()
        if row.estimate_bytes
    }
    return _stacked("Estimated memory at the peak, by category", bars, estimates.HEADINGS, "MB")


def _stacked(
    title: str, bars: Mapping[str, Mapping[str, float]], parts: Mapping[str, str], unit: str
) -> Chart:
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "y": list(bars),
            "x": values,
            "name": name,
            "marker": {"color": colour},
        }
        for (key, name), colour in zip(parts.items(), COLOURS[1:], strict=False)
        if any(values := [each.get(key, 0) for each in bars.values()])
    ]
    chart = chart_of(title, traces, axis_of(unit), named_axis(), legend=True)
    chart["layout"]["barmode"] = "stack"
    chart["layout"]["legend"]["traceorder"] = "normal"
    return with_room_for(chart, len(bars))


def _roofline(section: Section, rows: Sequence[Row]) -> Chart:
    colours, traces = colours_of(section), []
    for row in rows:
        per_byte, reached, work = steps.intensity(row), steps.reached_tflops(row), row.work
        if not (work and work.tflops and per_byte and reached and work.bandwidth_gb_s):
            continue
        slope, colour = work.bandwidth_gb_s / 1e3, colours[section.label(row)]
        ridge, shared = work.tflops / slope, {"name": label_of(section, row), "legendgroup": row.id}
        xs = [min(per_byte, ridge) / 4, ridge, max(per_byte, ridge) * 4]
        roof = {"x": xs, "y": [min(x * slope, work.tflops) for x in xs], "mode": "lines"}
        traces.append(shared | roof | {"line": {"color": colour, "width": 1}, "showlegend": False})
        point = {"x": [per_byte], "y": [reached], "mode": "markers"}
        traces.append(shared | point | {"marker": {"color": colour, "size": 11}})
    axes = axis_of("FLOP a byte", type="log"), axis_of("TFLOP/s", type="log")
    return chart_of("Roofline, under the measured ceilings", traces, *axes, legend=True)


def _over_time(
    section: Section, rows: Sequence[Row], field: str, title: str, unit: str, factor: int
) -> Chart:
    colours = colours_of(section)
    traces = [
        {
            "x": [each.time_s for each in readings],
            "y": [getattr(each, field) * factor for each in readings],
            "text": [plain(", ".join(each.throttle)) for each in readings],
            "name": label_of(section, row),
            "mode": "lines+markers",
            "line": {"color": colours[section.label(row)]},
            "marker": {"symbol": ["triangle-down" if e.throttle else "circle" for e in readings]},
        }
        for row in rows
        if (readings := [each for each in row.telemetry if getattr(each, field) is not None])
    ]
    axes = axis_of("seconds; a triangle is throttled"), axis_of(unit, rangemode="tozero")
    return chart_of(title, traces, *axes, legend=True)
