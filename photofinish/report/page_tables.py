"""Builds the tables of the HTML report, whose first column says all that identifies a line."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from photofinish.report import launches, metrics, quantization, steps
from photofinish.report.order import RankedSection
from photofinish.report.records import records
from photofinish.report.sections import RowGroup, Section
from photofinish.report.text import Table, duration, figure, ratio
from photofinish.report.views import ranked_view
from photofinish.results.ranking import needs_real_data
from photofinish.results.schema import KL, PHASES, Row

CURRENCY = "in the price's currency"
FAULTS = {"oom": "out of memory", "wrong": "wrong answers", "timeout": "out of time"}
# These headings of the plain tables name no unit.
UNITS = {"ceiling": "TFLOP/s", "busy": "of the time"}
UNITS |= dict.fromkeys(("learned", "by roofline", "by operators"), "ms")
LEADING_NUMBER = re.compile(r"[+-]?\d[\d,]*(\.\d+)?")


@dataclass(frozen=True)
class Cell:
    """A text with the `number` that it sorts by, and a `note` in small type under it."""

    text: str = ""
    number: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Line:
    """A line of a table. Its name, `place` and `state` stay in view when the cells scroll.

    `group` is the index of the row's group, by which the page's selector filters.
    """

    name: str
    place: str = ""
    state: str = ""
    kind: str = ""
    group: int | None = None
    cells: Sequence[Cell] = ()


@dataclass(frozen=True)
class Grid:
    """A table. Each heading is a title and a unit, and the first is that of the lines' names."""

    title: str
    headings: Sequence[tuple[str, str]]
    lines: Sequence[Line]


@dataclass(frozen=True)
class Column:
    """The column for one key of a row's record. A record may hold a finished `Cell` there."""

    key: str
    title: str
    unit: str = ""
    show: Callable[[Any], str] = figure
    missing: str = ""

    def cell(self, record: Mapping[str, Any]) -> Cell:
        if (value := record.get(self.key)) is None:
            return Cell(self.missing)
        return value if isinstance(value, Cell) else Cell(self.show(value), value)


SPEED = (
    Column("median_ms", "median time", "ms"),
    Column("speedup", "speed-up", "over the baseline"),
    Column("throughput", "throughput", "samples/s"),
    Column("ttft_ms", "first token", "ms"),
    Column("decode_tokens_per_s", "decode", "tokens/s"),
    Column("epoch_s", "time of an epoch", show=duration),
    Column("process_peak_mb", "peak memory", "MB above idle"),
)
MEAN = Column("mean_ms", "mean time", "ms")
ALLOCATED = Column("max_allocated_mb", "allocated by PyTorch", "MB on the GPU")
NEARNESS = (
    Column("agreement", "agreement", "with the baseline", "{:.1%}".format),
    Column("estimated_loss", "estimated loss", "of F1, without labels"),
    Column("cosine", "cosine similarity", "1 is identical", "{:.4f}".format),
    Column("output_error", "output error", "0 is identical", "{:.2g}".format),
)
FURTHER = (
    Column("p95_ms", "p95 time", "ms"),
    Column("p99_ms", "p99 time", "ms"),
    Column("energy_j", "GPU energy", "mJ a sample", lambda j: figure(j * 1e3), "not measured"),
    Column("joules_per_token", "GPU energy", "J a new token", missing="not measured"),
    Column("kv_cache_mb", "KV cache", "MB"),
    Column("build_s", "time to build", "s"),
    Column("artifact_mb", "artifact", "MB"),
)
STAGES = (
    Column("ttft_p95_ms", "p95 first token", "ms"),
    Column("ttft_p99_ms", "p99 first token", "ms"),
    Column("prefill_tokens_per_s", "prefill", "tokens/s"),
    Column("prefill_share", "prefill's share", "of the compute ceiling", "{:.1%}".format),
    Column("decode_speedup", "decode's speed-up", "over the baseline"),
    Column("decode_share", "decode's share", "of the bandwidth ceiling", "{:.1%}".format),
    Column("token_ms", "median token", "ms"),
    Column("token_p95_ms", "p95 token", "ms"),
    Column("token_p99_ms", "p99 token", "ms"),
    Column("tokens_per_s", "throughput", "tokens/s"),
    *(Column(f"{name}_ms", name, "ms") for name in PHASES),
    Column("mfu", "MFU", "of the compute ceiling", "{:.1%}".format),
    Column("losses", "loss", "first → last step"),
)


def row_tables(section: RankedSection) -> list[Grid]:
    """Returns the table of time, memory and quality, and then those of the further figures."""
    found = list(_lines(section))
    unit = "and its change" if any(score.change for score in section.metrics.values()) else ""
    scores = [
        Column(f"metric {name}", each.title, "nats" if name == KL else unit)
        for name, each in section.metrics.items()
    ]
    costs = (
        Column("cost_per_million", f"cost of a million {ranked_view(section).units}", CURRENCY),
        Column("cost_per_epoch", "cost of an epoch", CURRENCY),
    )
    main, further = [*SPEED, *scores, *NEARNESS, *costs], [MEAN, *FURTHER, ALLOCATED]
    if section.from_older_log:
        main, further = [MEAN, *main, ALLOCATED], []
    weights = ", with random weights" if section.random_weights else ""
    first = _grid(f"Time, memory and quality{weights}", main, found)
    others = (
        _grid(title, columns, [(line, each) for line, each in found if _fills(each, columns)])
        for title, columns in (("Further figures", further), ("The parts of a call", STAGES))
    )
    return [first, *(each for each in others if each.lines)]


def step_tables(section: RankedSection) -> list[Grid]:
    """Returns the tables of diagnosis, scaling and estimates, with their lines in ranking order."""
    if not (tables := steps.tables(section)):
        return []
    known = {
        (section.label(row), f"batch {row.batch_size}"): line_of(section, number, row)
        for number, group in enumerate(section.groups)
        for row in section.ranked(group)
    }
    found = []
    for grid in map(from_text, tables):
        cells = {(line.name, line.place): line.cells for line in grid.lines}
        lines = [replace(line, cells=cells[key]) for key, line in known.items() if key in cells]
        found.append(replace(grid, lines=lines))
    return found


def quantization_tables(section: RankedSection) -> list[Grid]:
    return list(map(from_text, quantization.tables(section)))


def from_text(table: Table) -> Grid:
    """Converts a plain table. Its column of batch sizes, if any, joins the lines' names."""
    kept = [at for at, title in enumerate(table.headers) if at and title != "batch"]
    batch = table.headers.index("batch") if "batch" in table.headers else None
    lines = [
        Line(
            line[0],
            place="" if batch is None else f"batch {line[batch]}",
            cells=[_parsed(line[at]) for at in kept],
        )
        for line in table.lines
    ]
    titles = (table.headers[at] for at in (0, *kept))
    return Grid(table.title, [(title, UNITS.get(title, "")) for title in titles], lines)


def place_of(section: Section, group: RowGroup) -> str:
    first = group.rows[0]
    return f"{first.device}, {first.group_label}" if len(section.devices) > 1 else first.group_label


def state_in_words(section: Section, row: Row) -> str:
    if row.status != "ok":
        return FAULTS.get(row.status, row.status)
    if (state := section.state(row)) == "not sound" and needs_real_data(row, section.limits):
        return "needs real data"
    return state


def line_of(section: Section, number: int, row: Row) -> Line:
    """Returns the line of a row in the section's group at index `number`, with no cells yet."""
    group = section.groups[number]
    kind = "unsound" if section.why_unsound(row) else ""
    if any(row is leader for leader in group.leaders):
        kind = "leader"
    place = place_of(section, group) + (", baseline" if row.is_baseline else "")
    return Line(row.name, place, state_in_words(section, row), kind, number)


def _lines(section: RankedSection) -> Iterator[tuple[Line, dict[str, Any]]]:
    by_id = dict(zip((row.id for row in section.rows), records([section]), strict=True))
    for number, group in enumerate(section.groups):
        mark = launches.MARK if launches.launch_bound(group) else ""
        for row in section.ranked(group):
            record = by_id[row.id] | _speedup_cells(row, mark) | _quality_cells(row)
            if row.joules_per_token:
                record["energy_j"] = None
            yield line_of(section, number, row), record


def _speedup_cells(row: Row, mark: str) -> dict[str, Cell]:
    cells = {}
    for key, speedup in (("speedup", row.speedup), ("decode_speedup", row.decode_speedup)):
        if speedup:
            text, _, interval = ratio(speedup, "" if row.is_baseline else mark).partition(" ")
            note = interval.strip("()") + ("" if speedup.paired else " unpaired")
            cells[key] = Cell(text, speedup.value, note.strip())
    return cells


def _quality_cells(row: Row) -> dict[str, Cell]:
    if (quality := row.quality) is None:
        return {}
    cells = {}
    for name, score in quality.scores.items():
        change = None if row.is_baseline else score.change
        note = metrics.change_text(score, change.value) if change else ""
        note = metrics.range_text(score) if name == KL else note
        cells[f"metric {name}"] = Cell(metrics.value_text(score), score.value, note)
    if loss := quality.estimated_loss:
        value, high = map(metrics.estimate_text, (loss.value, loss.high))
        cells["estimated_loss"] = Cell(value, loss.value, f"up to {high}")
    if losses := quality.losses:
        ends = ("not finite" if each is None else f"{each:.4g}" for each in (losses[0], losses[-1]))
        cells["losses"] = Cell(" → ".join(ends), losses[-1])
    return cells


def _fills(record: Mapping[str, Any], columns: Sequence[Column]) -> bool:
    return any(record.get(column.key) is not None for column in columns)


def _grid(
    title: str, columns: Sequence[Column], found: Sequence[tuple[Line, Mapping[str, Any]]]
) -> Grid:
    """Builds a table, and leaves out the columns that have no value."""
    kept = [each for each in columns if any(_fills(record, [each]) for _, record in found)]
    lines = [replace(line, cells=[each.cell(record) for each in kept]) for line, record in found]
    return Grid(title, [("variant", ""), *((each.title, each.unit) for each in kept)], lines)


def _parsed(text: str) -> Cell:
    """Reads the figure that a text starts with, and makes a note of the brackets that end it."""
    if not (number := LEADING_NUMBER.match(text)):
        return Cell(text)
    head, bracket, tail = text.partition(" (")
    return Cell(head, float(number[0].replace(",", "")), f"({tail}" if bracket else "")
