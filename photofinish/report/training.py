"""The tables of training rows."""

from photofinish.report.sections import Section
from photofinish.report.tables import grid
from photofinish.report.text import duration, figure
from photofinish.results import PHASES, Row


def phases(section: Section) -> list[str]:
    title = "Samples/s" + " (tokens/s)" * any(row.tokens_per_s for row in section.rows)
    title += ", and the time of an epoch" * any(row.epoch_s for row in section.rows)
    return [
        grid(section, title, _rates, lambda heat: heat.leaders),
        grid(section, f"Step, median ms: {' + '.join(PHASES)}", _phases),
    ]


def quality(section: Section) -> str:
    def cell(row: Row) -> str | None:
        if not (row.quality and (losses := row.quality.losses)):
            return None
        ends = (losses[0], losses[-1])
        return " → ".join("not finite" if loss is None else f"{loss:.4g}" for loss in ends)

    return grid(section, "Loss in the first and the last of a few steps on one batch", cell)


def _rates(row: Row) -> str | None:
    if not row.throughput:
        return None
    text = figure(row.throughput) + (f" ({figure(row.tokens_per_s)})" if row.tokens_per_s else "")
    return f"{text}, {duration(row.epoch_s)}" if row.epoch_s else text


def _phases(row: Row) -> str | None:
    if not (row.latency_ms and row.phases_ms):
        return None
    digits = 2 if row.latency_ms.median < 10 else 1
    parts = (f"{row.phases_ms.get(name, 0):,.{digits}f}" for name in PHASES)
    return f"{figure(row.latency_ms.median)}: {' + '.join(parts)}"
