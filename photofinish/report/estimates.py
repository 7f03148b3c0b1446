"""Tabulates the errors of estimates for the rows that were also measured."""

from collections.abc import Callable, Sequence

from photofinish.report.sections import Section
from photofinish.report.text import Table, figure, filled
from photofinish.results.schema import CATEGORIES, LENGTHS, MB, Estimate, Row

ALIKE = ("input_shapes", "lengths", "optimizer", "loss", "world_size", *LENGTHS)
HEADINGS = {name: name for name in CATEGORIES} | {"kv_cache": "KV cache"}


def across(sections: Sequence[Section]) -> list[Table]:
    """Compares the rows of `photofinish estimate` with measured rows from any of the files."""

    def key(row: Row) -> str:
        of = row.params.get("of")
        case = (of or row.scenario, row.model, row.backend if of else row.name)
        return repr((case, row.device[:3], row.batch_size, *map(row.params.get, ALIKE)))

    rows = [row for section in sections for row in section.rows]
    made = {key(row): row for row in rows if row.is_estimate and row.estimate_bytes}
    pairs = [(made[key(row)], row) for row in rows if not row.is_estimate and key(row) in made]
    return errors(pairs, lambda row: f"{row.model} {row.name}")


def errors(pairs: Sequence[tuple[Row, Row]], name: Callable[[Row], str]) -> list[Table]:
    """Tabulates errors. Each pair is an estimated row and a measured row, which may be the same."""
    lines = []
    for estimated, row in pairs:
        if not (row.memory_mb and row.latency_ms and estimated.estimate_bytes):
            continue
        real = row.memory_mb.process_peak if row.device == "cpu" else row.memory_mb.max_allocated
        predicted, times = estimated.estimate_bytes["total"] / MB, estimated.estimate or Estimate()
        step_ms, timed = row.latency_ms.median, times.roofline_ms or times.operators_ms
        line = {
            "row": name(row),
            "batch": str(row.batch_size),
            "measured MB": figure(real) if real else "",
            "estimated MB": _against(predicted, real),
            "measured ms": figure(step_ms) if timed else "",
            "learned": _against(times.learned_ms, step_ms),
            "by roofline": _against(times.roofline_ms, step_ms),
            "by operators": _against(times.operators_ms, step_ms),
        }
        lines.append(line)
    title = "Estimated against measured (error)"
    if any(row.device == "cpu" for _, row in pairs):
        title += "; on a CPU the measure also holds the libraries' buffers and the heap's slack"
    return filled(title, lines)


def _against(predicted: float | None, real: float | None) -> str:
    error = f" ({predicted / real - 1:+.1%})" if predicted and real else ""
    return f"{figure(predicted)}{error}" if predicted else ""
