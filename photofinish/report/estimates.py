"""The tables of estimates, and their errors where a row was measured too."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from photofinish.report.sections import Section
from photofinish.report.text import Table, figure, filled, listed
from photofinish.request import MOST_BATCH_SIZE
from photofinish.results import CATEGORIES, LENGTHS, MB, Estimate, Row

ALIKE = ("input_shapes", "optimizer", "loss", "world_size", *LENGTHS)
HEADINGS = {name: name for name in CATEGORIES} | {"kv_cache": "KV cache"}
KERNELS = {
    "cudnn": "cuDNN's fused kernel",
    "flash": "FlashAttention",
    "efficient": "the memory-efficient kernel",
    "math": "no fused kernel",
}


def in_order(section: Section) -> list[Row]:
    """Case by case, each from its smallest batch up."""
    names = list(dict.fromkeys(row.name for row in section.rows))
    return sorted(section.rows, key=lambda row: names.index(row.name))


def facts(section: Section) -> dict[str, object]:
    estimates = [row.estimate for row in section.rows if row.estimate]
    count, room = section.rows[0].parameters, estimates and estimates[0].capacity_bytes
    found = {
        "Parameters": count and f"{count:,}",
        "Room for tensors": room and f"{figure(room / MB)} MB",
        "Operators timed on": next((each.timed_on for each in estimates if each.timed_on), None),
    }
    return {name: value for name, value in found.items() if value}


def tables(section: Section) -> list[Table]:
    rows = [row for row in in_order(section) if row.estimate_bytes]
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
        *filled("Peak memory in MB, and the time of a step in ms", list(map(_line, rows))),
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
    if any(row.params.get("world_size") for row in section.rows):
        yield "Memory and batch sizes are those of one GPU. Several GPUs have no step time."


def across(sections: Sequence[Section]) -> list[Table]:
    """Rows of `photofinish estimate` against measured rows of any of the files."""

    def key(row: Row) -> str:
        scenario = row.params.get("of") if row.estimates else row.scenario
        place = (scenario, row.model, row.name if not row.estimates else row.backend)
        return repr((place, row.device[:3], row.batch_size, *map(row.params.get, ALIKE)))

    rows = [row for section in sections for row in section.rows]
    made = {key(row): row for row in rows if row.estimates and row.estimate_bytes}
    pairs = [(made[key(row)], row) for row in rows if not row.estimates and key(row) in made]
    return errors(pairs, lambda row: f"{row.model} {row.name}")


def errors(pairs: Sequence[tuple[Row, Row]], name: Callable[[Row], str]) -> list[Table]:
    """Each pair is an estimated row and a measured one, which may be the same."""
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
            "by roofline": _against(times.roofline_ms, step_ms),
            "by operators": _against(times.operators_ms, step_ms),
        }
        lines.append(line)
    title = "Estimated against measured (error)"
    if any(row.device == "cpu" for _, row in pairs):
        title += "; on a CPU the measure also holds the libraries' buffers and the heap's slack"
    return filled(title, lines)


def _largest(size: int) -> str:
    return f"{size:,}{' or more' * (size == MOST_BATCH_SIZE)}" if size else "none"


def _against(predicted: float | None, real: float | None) -> str:
    error = f" ({predicted / real - 1:+.1%})" if predicted and real else ""
    return f"{figure(predicted)}{error}" if predicted else ""


def _line(row: Row) -> dict[str, str]:
    estimate = row.estimate or Estimate()
    times = {"by roofline": estimate.roofline_ms, "by operators": estimate.operators_ms}
    return {
        "case": row.name,
        "batch": str(row.batch_size),
        **_sizes(row.estimate_bytes or {}),
        "fits": {None: "", True: "yes", False: "no"}[estimate.fits],
        **{f"ms {method}": figure(ms) if ms else "" for method, ms in times.items()},
    }


def _sizes(sizes: Mapping[str, int]) -> dict[str, str]:
    parts = {heading: sizes.get(name, 0) for name, heading in HEADINGS.items()}
    every = {"total": sum(parts.values())} | parts
    return {heading: _megabytes(size) if size else "" for heading, size in every.items()}


def _megabytes(size: int) -> str:
    return figure(size / MB) if size >= MB else f"{max(size / MB, 0.01):.2f}"
