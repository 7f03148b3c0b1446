"""Compares the winners of one model across machines, in speed and in cost."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from photofinish.report.page_tables import CURRENCY, Cell, Grid, Line
from photofinish.report.plotting import COLOURS, Chart, axis_of, chart_of, plain, sizes_axis
from photofinish.report.sections import Section, eligible_variant
from photofinish.report.text import figure
from photofinish.report.views import ranked_view
from photofinish.results.schema import Row

# Each machine's name has the section that it is in, and its winner at each batch size.
Winners = dict[str, tuple[Section, list[Row]]]


@dataclass(frozen=True)
class Comparison:
    """One model on several machines. `unpriced` names the hardware that has no price."""

    title: str
    charts: list[Chart]
    table: Grid
    unpriced: list[str]


def comparisons(sections: Sequence[Section]) -> list[Comparison]:
    """Returns a comparison for each model that is in several of the ranked sections."""
    by_model = defaultdict(list)
    for section in sections:
        first = section.rows[0]
        shapes = str([first.params.get(key) for key in ("input_shapes", "lengths")])
        by_model[first.model, first.setting, shapes].append(section)
    return [_comparison(each) for each in by_model.values() if len(each) > 1]


def _comparison(sections: Sequence[Section]) -> Comparison:
    places = [(section, device) for section in sections for device in section.devices]
    hardware = [section.hardware(device) for section, device in places]
    winners: Winners = {}
    for (section, device), name in zip(places, hardware, strict=True):
        machine = f", {section.rows[0].machine}" if section.one_of_several_machines else ""
        label = f"{name} ({section.source}{machine})" if hardware.count(name) > 1 else name
        label += f", {len(winners) + 1}" if label in winners else ""
        rows = [g.leaders[0] for g in section.groups if g.leaders and g.rows[0].device == device]
        winners[label] = section, rows
    cost = f"cost of a million {ranked_view(sections[0]).units}"
    charts = (
        _chart("Throughput", "samples per second", winners, lambda _, row: row.throughput),
        _chart(cost.capitalize(), CURRENCY, winners, Section.cost_per_million),
    )
    name = replace(sections[0], one_of_several_machines=False).name
    unpriced = (each.hardware(device) for each, device in places if not each.price_keys(device))
    return Comparison(
        f"{name}: the fastest {eligible_variant(sections)} on each machine",
        [chart for chart in charts if chart["data"]],
        _table(winners, cost),
        list(dict.fromkeys(unpriced)),
    )


def _chart(
    title: str, unit: str, winners: Winners, value: Callable[[Section, Row], float | None]
) -> Chart:
    traces = [
        {
            "x": [row.batch_size for row in rows],
            "y": values,
            "text": [plain(row.name) for row in rows],
            "name": plain(label),
            "mode": "lines+markers",
            "line": {"color": COLOURS[(number + 1) % len(COLOURS)]},
        }
        for number, (label, (section, rows)) in enumerate(winners.items())
        if any(values := [value(section, row) for row in rows])
    ]
    sizes = sizes_axis([row for _, rows in winners.values() for row in rows])
    return chart_of(title, traces, sizes, axis_of(unit, type="log"), legend=True)


def _table(winners: Winners, cost_title: str) -> Grid:
    """Tabulates the winners from the cheapest up. Those with no price follow, by throughput."""
    found = [(label, each, row) for label, (each, rows) in winners.items() for row in rows]
    costs = [section.cost_per_million(row) for _, section, row in found]
    priced = any(cost is not None for cost in costs)
    lines = []
    for (label, section, row), cost in sorted(
        zip(found, costs, strict=True),
        key=lambda each: (each[1] is None, each[1], -(each[0][2].throughput or 0)),
    ):
        values = [cost] if priced else []
        values += [row.throughput, row.latency_ms.median if row.latency_ms else None]
        cells = [Cell() if each is None else Cell(figure(each), each) for each in values]
        lines.append(Line(label, f"{row.name}, {row.group_label}", section.state(row), cells=cells))
    headings = [("machine", ""), *([(cost_title, CURRENCY)] if priced else [])]
    headings += [("throughput", "samples/s"), ("median time", "ms")]
    return Grid(f"The winners, the {'cheapest' if priced else 'fastest'} first", headings, lines)
