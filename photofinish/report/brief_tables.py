"""Lays out a section's times, memory and quality in few lines, for a terminal.

Each quantity has a line per variant and a column per batch size. One that is the same at every
batch size takes a single column beside another table. If there is too little room, the least
important quantities do so too, as ranges.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from photofinish.report import launches, metrics
from photofinish.report.scenarios.view import Quantity
from photofinish.report.sections import AGREEMENT, COSINE, Criterion, Section
from photofinish.report.tables import UNSOUND, best_rows, peak_mb, smallest, status_text
from photofinish.report.text import escape, figure
from photofinish.report.views import ranked_view
from photofinish.results.schema import Row, Score

WIDTH = 100
# A column is its heading, followed by a cell for each variant.
Column = list[str]
# The rows of each variant that ran, by its label and then by batch size.
Variants = dict[str, dict[int, Row]]


@dataclass(frozen=True)
class _Layout:
    """The first `spread` quantities may have a column per batch size.

    A `narrow` layout takes short headings, and leaves out speed-ups and optional quantities.
    """

    spread: int
    narrow: bool


def brief_tables(section: Section, max_lines: int) -> str:
    """Returns the fullest layout that fits in `max_lines`, or else the one that comes nearest."""
    if not (variants := ran_variants(section)):
        return ""
    quantities = [each for each in _quantities(section) if _has_values(each, section)]
    layouts = (
        _Layout(spread, narrow)
        for spread in range(len(quantities), 0, -1)
        for narrow in (False, True)
    )
    texts = [_render(section, variants, quantities, layout) for layout in layouts]

    def excess(text: str) -> tuple[int, int]:
        lines = text.splitlines()
        return max(max(map(len, lines)) - WIDTH, 0), max(len(lines) - max_lines, 0)

    return min(texts, key=excess)


def ran_variants(section: Section) -> Variants:
    found: Variants = defaultdict(dict)
    for row in section.rows:
        found[section.label(row)][row.batch_size] = row
    return {label: rows for label, rows in found.items() if any(map(_median_ms, rows.values()))}


def _median_ms(row: Row) -> float | None:
    return row.latency_ms.median if row.latency_ms else None


def _has_values(quantity: Quantity, section: Section) -> bool:
    return any(quantity.value(row) is not None for row in section.rows)


def _quantities(section: Section) -> Iterator[Quantity]:
    """Lists what the tables show, in the order in which it deserves a column per batch size."""
    view = ranked_view(section)
    yield Quantity(f"{view.time_title}, ms", _median_ms, best=lambda group: group.leaders)
    yield from view.rates
    yield Quantity(
        "Peak memory, MB", peak_mb, short="Peak memory", best=lambda g: smallest(section, g)
    )
    if not view.scored:
        yield Quantity(
            view.score_title.capitalize(),
            lambda row: view.score_value(row.quality) if row.quality else None,
            "{:.4g}".format,
        )
        return
    criterion = section.criterion
    if not criterion.metric:
        form = "{:.1%}" if criterion is AGREEMENT else "{:.4f}" if criterion is COSINE else "{:.2g}"
        title = criterion.title if section.metrics else f"No {view.score_title}; {criterion.title}"
        yield replace(_judged(criterion, title), show=form.format, short=criterion.title)
    for name, score in section.metrics.items():
        judged = _judged(section.metric_criterion(name), metrics.heading(score))
        yield replace(judged, show=functools.partial(_score_text, score))
    if criterion is AGREEMENT:
        yield Quantity("Est. loss", _estimated_loss, metrics.estimate_text, optional=True)


def _judged(criterion: Criterion, title: str) -> Quantity:
    return Quantity(
        title,
        lambda row: criterion.value(row.quality) if row.quality else None,
        best=lambda group: best_rows(group, criterion),
    )


def _score_text(score: Score, value: float) -> str:
    return metrics.value_text(replace(score, value=value))


def _estimated_loss(row: Row) -> float | None:
    loss = row.quality.estimated_loss if row.quality else None
    return loss.value if loss else None


def _render(
    section: Section, variants: Variants, quantities: Sequence[Quantity], layout: _Layout
) -> str:
    time, *others = (each for each in quantities if not (layout.narrow and each.optional))
    tables = [_spread(section, variants, time, timed=True, speedups=not layout.narrow)]
    for place, quantity in enumerate(others, 1):
        ranges = [_range(quantity, rows) for rows in variants.values()]
        if place < layout.spread and any(len(each) > 1 for each in ranges):
            tables.append(_spread(section, variants, quantity))
            continue
        heading = (layout.narrow and quantity.short) or quantity.title
        column = [escape(heading), *("–".join(each) or "–" for each in ranges)]
        if _width([*tables[-1], column]) > WIDTH:
            tables.append([["variant", *map(escape, variants)]])
        tables[-1].append(column)
    return "\n\n".join(map(_markdown, tables))


def _range(quantity: Quantity, rows: dict[int, Row]) -> list[str]:
    """Returns a variant's least and greatest value as text, or one text if both look the same."""
    found = (quantity.value(row) for row in rows.values() if row.status == "ok")
    values = sorted(value for value in found if value is not None)
    return list(dict.fromkeys(map(quantity.show, values[:1] + values[-1:])))


def _spread(
    section: Section,
    variants: Variants,
    quantity: Quantity,
    timed: bool = False,
    speedups: bool = False,
) -> list[Column]:
    """Returns a table with a column per batch size. That of the times marks who cannot win."""
    best = {row.id for group in section.groups for row in quantity.best(group)}
    marked = launches.marked_rows(section)

    def cell(row: Row | None) -> str:
        if row is None:
            return "not run"
        if row.status != "ok" or (value := quantity.value(row)) is None:
            return status_text(row)
        text = f"**{quantity.show(value)}**" if row.id in best else quantity.show(value)
        if timed and section.why_unsound(row):
            text = f"{UNSOUND} {text}"
        if speedups and row.speedup:
            text += f" {figure(row.speedup.value)}×{launches.MARK if row.id in marked else ''}"
        return text

    sizes = sorted({row.batch_size for row in section.rows})
    columns = [[f"batch {s}", *(cell(rows.get(s)) for rows in variants.values())] for s in sizes]
    return [[escape(quantity.title), *map(escape, variants)], *columns]


def _width(table: Sequence[Column]) -> int:
    return sum(max(map(len, column)) + len(" | ") for column in table) + 1


def _markdown(table: Sequence[Column]) -> str:
    """Formats a table with no more padding than its cells need, which `tabulate` cannot."""
    widths = [max(map(len, column)) for column in table]
    padded = [[cell.ljust(widths[0]) for cell in table[0]]]
    padded += [[cell.rjust(w) for cell in c] for c, w in zip(table[1:], widths[1:], strict=True)]
    heading, *lines = (f"| {' | '.join(cells)} |" for cells in zip(*padded, strict=True))
    rules = [":" + "-" * (widths[0] + 1), *("-" * (width + 1) + ":" for width in widths[1:])]
    return "\n".join([heading, f"|{'|'.join(rules)}|", *lines])
