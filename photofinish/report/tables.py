"""The markdown tables of a section, with a line per variant and a column per batch size."""

from collections import defaultdict
from collections.abc import Callable

from photofinish.report import launches, metrics
from photofinish.report.scenarios.view import RankedView
from photofinish.report.sections import Criterion, RowGroup, Section
from photofinish.report.text import escape, figure, ratio, table
from photofinish.results.schema import KL, MB, Row

UNSOUND = "†"
MEMORY_TIE = 1.01


def summary(section: Section, view: RankedView) -> str:
    marked = launches.marked_rows(section)

    def cell(row: Row) -> str | None:
        if row.latency_ms is None:
            return None
        per_sample = f"{figure(row.latency_ms.median / (1 if view.end_to_end else row.samples))} ms"
        if row.speedup is None:
            return per_sample
        unpaired = "" if row.speedup.paired else " unpaired"
        if row.id in marked:
            return f"{per_sample}, {ratio(row.speedup, launches.MARK)}{unpaired}"
        return f"{ratio(row.speedup)}{unpaired}, {per_sample}"

    interval = " (95% interval)" if section.has_intervals else ""
    time = "end-to-end latency" if view.end_to_end else "time per sample"
    title = f"Speed-up over the baseline{interval}, and {time}"
    return grid(section, title, cell, lambda group: group.leaders)


def memory(section: Section) -> str:
    def cell(row: Row) -> str | None:
        if row.memory_mb is None:
            return None
        peak, allocated = row.memory_mb.process_peak, row.memory_mb.max_allocated
        if section.from_older_log:
            return figure(allocated) if allocated else None
        text = figure(peak) if peak else "unknown"
        text += f" ({figure(allocated)})" if allocated else ""
        return f"{text}, KV {figure(cache)}" if (cache := row.memory_mb.kv_cache) else text

    title = "Peak memory, MB on top of Python and its libraries"
    if section.from_older_log:
        title = "Peak GPU memory, MB, as logged"
    elif any(row.memory_mb and row.memory_mb.max_allocated for row in section.rows):
        title += " (and PyTorch's max_memory_allocated)"
    if any(row.memory_mb and row.memory_mb.kv_cache for row in section.rows):
        title += ", and the KV cache's part of it"
    return grid(section, title, cell, lambda group: smallest(section, group))


def artifact_sizes(section: Section) -> str:
    """Lists each variant's size on disk, which is that of its first row."""
    sizes: dict[str, float] = {}
    for row in section.rows:
        if row.artifact_mb:
            sizes.setdefault(row.name, row.artifact_mb)
    listing = ", ".join(f"{escape(name)} {figure(size)}" for name, size in sizes.items())
    return listing and f"Artifacts on disk, in MB: {listing}."


def metric_table(section: Section, name: str, title: str | None = None) -> str:
    """Returns the table of one metric. Among several metrics, it says which one decides."""

    def cell(row: Row) -> str | None:
        score = row.quality.scores.get(name) if row.quality else None
        if score and name == KL and (interval := metrics.range_text(score)):
            return f"{metrics.value_text(score)} ({interval})"
        return metrics.value_text(score) if score else None

    title = title or escape(metrics.heading(section.metrics[name]))
    if len(section.metrics) > 1 and name == next(iter(section.metrics)):
        title += ", which decides"
    if name == KL:
        title += " from the baseline, nats (95% interval)"
    return grid(
        section, title, cell, lambda group: best_rows(group, section.metric_criterion(name))
    )


def further_metrics(section: Section) -> list[str]:
    """Returns tables of the metrics that the view's table of quality leaves out.

    The view accounts for a single metric, even where another figure decides.
    """
    if len(section.metrics) < 2:
        return []
    names = (name for name in section.metrics if name != section.criterion.metric)
    return [metric_table(section, name) for name in names]


def best_rows(group: RowGroup, criterion: Criterion) -> list[Row]:
    """Returns the rows that have the group's best value of the criterion."""
    values = {
        row.id: value
        for row in group.rows
        if row.status == "ok"
        and row.quality
        and (value := criterion.value(row.quality)) is not None
    }
    best = (max if criterion.higher_is_better else min)(values.values(), default=0.0)
    return [row for row in group.rows if values.get(row.id) == best]


def running_costs(section: Section, view: RankedView) -> list[str]:
    """Returns the tables of cost and energy for which the rows have figures."""
    figures: dict[str, Callable[[Row], float | None]] = {
        "Cost of an epoch, in the price's currency": section.cost_per_epoch,
        f"Cost of a million {view.units}, in the price's currency": section.cost_per_million,
        "Energy of the whole GPU, joules per new token": lambda row: row.joules_per_token,
    }
    if not view.end_to_end:
        figures["Energy of the whole GPU, mJ per sample"] = lambda r: (r.energy_j or 0) * 1e3

    def one(title: str, value: Callable[[Row], float | None]) -> str:
        def cell(row: Row) -> str | None:
            if amount := value(row):
                return figure(amount)
            return "not measured" if row.status == "ok" else None

        return grid(section, title, cell)

    return [one(title, value) for title, value in figures.items() if any(map(value, section.rows))]


def peak_mb(row: Row) -> float | None:
    if row.is_estimate:
        return row.estimate_bytes["total"] / MB if row.estimate_bytes else None
    return row.memory_mb.process_peak if row.memory_mb else None


def smallest(section: Section, group: RowGroup) -> list[Row]:
    """Returns the row that can win and takes least memory, then those that tie with it."""
    peaks = {row.id: peak for row in group.rows if (peak := peak_mb(row))}
    rows = [row for row in group.rows if row.id in peaks and not section.why_unsound(row)]
    rows.sort(key=lambda row: peaks[row.id])
    return [row for row in rows if peaks[row.id] <= peaks[rows[0].id] * MEMORY_TIE]


def status_text(row: Row) -> str:
    """Returns what a table shows in place of a figure that the row lacks."""
    if row.left_out:
        return "left out"
    return "unknown" if row.status == "ok" else row.status


def grid(
    section: Section,
    title: str,
    cell: Callable[[Row], str | None],
    best: Callable[[RowGroup], list[Row]] = lambda _: [],
) -> str:
    """Returns a table of each row's `cell`, with each group's `best` rows in bold."""
    sizes = sorted({row.batch_size for row in section.rows})
    lines: dict[str, dict[int, str]] = defaultdict(dict)
    for group in section.groups:
        marked = {row.id for row in best(group)}
        for row in group.rows:
            text = cell(row)
            if text is None:
                text = status_text(row)
            elif row.status != "ok":
                text += f" ({row.status})"
            else:
                text = f"**{text}**" if row.id in marked else text
                text += f" {UNSOUND}" if section.why_unsound(row) else ""
            lines[section.label(row)][row.batch_size] = text
    body = table(
        ["variant", *(f"batch {size}" for size in sizes)],
        [
            [escape(name), *(cells.get(s, "not run") for s in sizes)]
            for name, cells in lines.items()
        ],
        ["left", *["right"] * len(sizes)],
    )
    if section.random_weights:
        title += ", with random weights"
    return f"**{title}**\n\n{body}"
