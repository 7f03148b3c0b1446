"""The tables and the chart of estimates."""

from collections.abc import Iterator, Mapping

from photofinish.report.estimates import HEADINGS
from photofinish.report.plotting import Chart, plain
from photofinish.report.scenarios.view import TableView
from photofinish.report.sections import Section
from photofinish.report.step_charts import memory_parts
from photofinish.report.text import Table, duration, figure, filled, listed, span
from photofinish.request import MAX_BATCH_SIZE
from photofinish.results.schema import MB, Estimate, Row

KERNELS = {
    "cudnn": "cuDNN's fused kernel",
    "flash": "FlashAttention",
    "efficient": "the memory-efficient kernel",
    "math": "no fused kernel",
}


def in_order(section: Section) -> list[Row]:
    """Returns the rows case by case, and those of a case from the smallest batch up."""
    names = list(dict.fromkeys(row.name for row in section.rows))
    return sorted(section.rows, key=lambda row: names.index(row.name))


def facts(section: Section) -> dict[str, object]:
    estimates = [row.estimate for row in section.rows if row.estimate]
    count, room = section.rows[0].parameters, estimates and estimates[0].capacity_bytes
    samples = section.rows[0].params.get("epoch_samples")
    prices = [section.prices[key] for key in section.price_keys(section.devices[0])]
    found = {
        "Parameters": count and f"{count:,}",
        "Room for tensors": room and f"{figure(room / MB)} MB",
        "Samples in an epoch": samples and f"{samples:,}",
        "Price per hour": prices and f"{prices[0]:g}",
        "Times learned from": next((e.learned_from for e in estimates if e.learned_from), None),
        "Operators timed on": next((each.timed_on for each in estimates if each.timed_on), None),
    }
    return {name: value for name, value in found.items() if value}


def tables(section: Section) -> list[Table]:
    rows = [row for row in in_order(section) if row.estimate_bytes]
    timed = [r for r in rows if r.estimate and (r.estimate.roofline_ms or r.estimate.operators_ms)]
    largest = {row.name: row.estimate.largest_batch for row in rows if row.estimate}
    fitting = [
        {"case": name, "largest batch": _largest(size)}
        for name, size in largest.items()
        if size is not None
    ]
    heaviest = max(rows, key=lambda row: (row.estimate_bytes or {})["total"], default=None)
    modules = heaviest.estimate.modules if heaviest and heaviest.estimate else {}
    where = heaviest and f"{heaviest.name} at batch {heaviest.batch_size}"
    return [
        *filled("Peak memory in MB", list(map(_memory_line, rows))),
        *filled("The time of a step in ms", [_time_line(section, row) for row in timed]),
        *filled("The largest batch that fits", fitting),
        *filled(
            f"By module, in MB, at the peak of {where}",
            [{"module": name} | _sizes(sizes) for name, sizes in modules.items()],
        ),
    ]


def remarks(section: Section) -> Iterator[str]:
    kernels: dict[str, dict[str, None]] = {}
    for row in in_order(section):
        if row.status != "ok":
            yield f"{row.name} at batch {row.batch_size} ({row.status}): {row.reason}"
        for kernel in row.estimate.attention if row.estimate else ():
            kernels.setdefault(KERNELS.get(kernel, kernel), {})[row.backend] = None
    for kernel, backends in kernels.items():
        yield f"Attention takes {kernel} in {listed(backends)}."
    for why in filter(None, dict.fromkeys(r.estimate and r.estimate.guessed for r in section.rows)):
        yield f"These figures are a guess: {why}."
    estimates = (row.estimate for row in section.rows if row.estimate)
    for why in filter(None, dict.fromkeys(each.learned_guessed for each in estimates)):
        yield f"The learned time is a guess: {why}."
    if section.prices and not any(row.params.get("epoch_samples") for row in section.rows):
        yield "An epoch has no cost, since its size is not known. Give --epoch-samples."
    if any(row.params.get("world_size") for row in section.rows):
        yield "Memory and batch sizes are those of one GPU. Several GPUs have no step time."


def charts(section: Section) -> list[Chart]:
    rows = in_order(section)
    # Whole names would leave no room for the bars, so the words that all names share are dropped.
    words = [[*row.name.split(", "), f"batch {row.batch_size}"] for row in rows]
    shared = set.intersection(*map(set, words)) if len(rows) > 1 else set()
    names = (", ".join(word for word in each if word not in shared) for each in words)
    chart = memory_parts(dict(zip(map(plain, names), rows, strict=True)))
    if rows[0].estimate and (room := rows[0].estimate.capacity_bytes):
        at = room / MB
        edge = {"x0": at, "x1": at, "y0": 0, "y1": 1, "yref": "paper", "line": {"dash": "dot"}}
        chart["layout"]["shapes"] = [{"type": "line"} | edge]
        chart["title"] += ", and what the device holds"
    return [chart] if chart["data"] else []


def _largest(size: int) -> str:
    if size == MAX_BATCH_SIZE:
        return f"{size:,} or more"
    return f"{size:,}" if size else "none"


def _memory_line(row: Row) -> dict[str, str]:
    return {
        "case": row.name,
        "batch": str(row.batch_size),
        **_sizes(row.estimate_bytes or {}),
        "fits": {None: "", True: "yes", False: "no"}[row.estimate.fits if row.estimate else None],
    }


def _time_line(section: Section, row: Row) -> dict[str, str]:
    times, cost = row.estimate or Estimate(), section.cost_per_epoch(row)
    ends = [each for each in (times.learned_low_ms, times.learned_high_ms) if each]
    mark = " (a guess)" if times.learned_guessed or times.guessed else ""
    return {
        "case": row.name,
        "batch": str(row.batch_size),
        "learned": figure(times.learned_ms) + mark if times.learned_ms else "",
        "95% interval": span(ends) if ends else "",
        "by roofline": figure(times.roofline_ms) if times.roofline_ms else "",
        "by operators": figure(times.operators_ms) if times.operators_ms else "",
        "an epoch": duration(row.epoch_s) if row.epoch_s else "",
        "cost of an epoch": figure(cost) if cost else "",
    }


def _sizes(sizes: Mapping[str, int]) -> dict[str, str]:
    parts = {heading: sizes.get(name, 0) for name, heading in HEADINGS.items()}
    every = {"total": sum(parts.values())} | parts
    return {heading: _megabytes(size) if size else "" for heading, size in every.items()}


def _megabytes(size: int) -> str:
    return figure(size / MB) if size >= MB else f"{max(size / MB, 0.01):.2f}"


VIEW = TableView(
    title="estimates",
    facts=facts,
    tables=tables,
    remarks=remarks,
    charts=charts,
    row_options=("seq_len", "image_size"),
)
