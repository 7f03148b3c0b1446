"""A model's tables: a line per variant and a column per batch size."""

from collections import defaultdict
from collections.abc import Callable

from photofinish.report.sections import Heat, Section
from photofinish.report.text import escape, figure, listed, ratio, table
from photofinish.results import Row

UNSOUND = "†"
MEMORY_TIE = 1.01
DRIFT = 1.10
LABEL_SOURCES = {
    "image": "add `--data FOLDER`, with a folder of images per class, or `--data imagenette`",
    "text": "add `--data FILE.csv`, with text and label columns, or `--data imdb`",
}


def summary(section: Section) -> str:
    def cell(row: Row) -> str | None:
        if row.latency_ms is None:
            return None
        per_sample = f"{figure(row.latency_ms.median / row.batch_size)} ms"
        if row.speedup is None:
            return per_sample
        return f"{ratio(row.speedup)}{'' if row.speedup.paired else ' unpaired'}, {per_sample}"

    title = "Speed-up over the baseline (95% interval), and time per sample"
    return _grid(section, title, cell, lambda heat: heat.leaders)


def latency(section: Section) -> str:
    def cell(row: Row) -> str | None:
        return figure(row.latency_ms.median) if row.latency_ms else None

    grid = _grid(section, "Inference time, median ms per batch", cell, lambda heat: heat.leaders)
    return "\n\n".join([grid, *_reasons(section), *_drift(section)])


def memory(section: Section) -> str:
    def cell(row: Row) -> str | None:
        if row.memory_mb is None:
            return None
        peak, allocated = row.memory_mb.process_peak, row.memory_mb.max_allocated
        text = figure(peak) if peak else "unknown"
        return f"{text} ({figure(allocated)})" if allocated else text

    title = "Peak memory, MB above the idle process"
    if any(row.memory_mb and row.memory_mb.max_allocated for row in section.rows):
        title += " (and PyTorch's max_memory_allocated)"
    return _grid(section, title, cell, lambda heat: smallest(section, heat))


def quality(section: Section) -> str:
    labelled = any(row.quality and row.quality.f1 is not None for row in section.rows)

    def score(row: Row) -> float | None:
        if row.quality is None:
            return None
        if section.random_weights or row.quality.agreement is None:
            return None if (error := row.quality.output_error) is None else -error
        return row.quality.f1 if labelled else row.quality.agreement

    def cell(row: Row) -> str | None:
        if (value := score(row)) is None or row.quality is None:
            return None
        if section.random_weights or row.quality.agreement is None:
            return f"output error {abs(value):.2g}"
        return f"{value:.4f}" if labelled else f"agrees {value:.1%}"

    def best(heat: Heat) -> list[Row]:
        scores = {
            row.id: s for row in heat.rows if row.status == "ok" and (s := score(row)) is not None
        }
        top = max(scores.values(), default=0.0)
        return [row for row in heat.rows if scores.get(row.id) == top]

    grid = _grid(section, "F1, macro average", cell, best)
    params = section.rows[0].params
    if section.random_weights:
        return f"{grid}\n\nRandom weights have no F1, so the output error alone decides."
    if labelled or not any(row.quality for row in section.rows):
        return grid
    if params.get("labelled"):
        return f"{grid}\n\nF1 needs a first output with a score for each of two or more classes."
    cure = LABEL_SOURCES.get(str(params.get("task")), "give the model labelled `examples`")
    return f"{grid}\n\nThere are no labels, so F1 is unknown. For F1, {cure}."


def peak_mb(row: Row) -> float | None:
    return row.memory_mb.process_peak if row.memory_mb else None


def smallest(section: Section, heat: Heat) -> list[Row]:
    """The sound row that takes least memory, then those that tie with it."""
    peaks = {row.id: peak for row in heat.rows if (peak := peak_mb(row))}
    rows = [row for row in heat.rows if row.id in peaks and not section.why_unsound(row)]
    rows.sort(key=lambda row: peaks[row.id])
    return [row for row in rows if peaks[row.id] <= peaks[rows[0].id] * MEMORY_TIE]


def _grid(
    section: Section,
    title: str,
    cell: Callable[[Row], str | None],
    best: Callable[[Heat], list[Row]],
) -> str:
    sizes = sorted({row.batch_size for row in section.rows})
    lines: dict[str, dict[int, str]] = defaultdict(dict)
    for heat in section.heats:
        marked = {row.id for row in best(heat)}
        for row in heat.rows:
            text = cell(row)
            if text is None:
                text = "unknown" if row.status == "ok" else row.status
            elif row.status != "ok":
                text += f" ({row.status})"
            else:
                text = f"**{text}**" if row.id in marked else text
                text += f" {UNSOUND}" if section.why_unsound(row) else ""
            lines[section.label(row)][row.batch_size] = text
    grid = table(
        ["variant", *(f"batch {size}" for size in sizes)],
        [
            [escape(name), *(cells.get(s, "not run") for s in sizes)]
            for name, cells in lines.items()
        ],
        ["left", *["right"] * len(sizes)],
    )
    if section.random_weights:
        title += ", with random weights"
    return f"**{title}**\n\n{grid}"


def _reasons(section: Section) -> list[str]:
    """Why cells have no figure or cannot win; variants with one reason share a line."""
    sizes: dict[tuple[str, str], list[int]] = defaultdict(list)
    for row in section.rows:
        if reason := section.why_unsound(row):
            state = f"{UNSOUND} not sound" if row.status == "ok" else row.status
            sizes[section.label(row), f"{state}: {escape(reason)}"].append(row.batch_size)
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (label, reason), batches in sizes.items():
        names[listed(batches), reason].append(escape(label))
    lines = [f"- {listed(who)} at batch {at}, {reason}" for (at, reason), who in names.items()]
    return ["\n".join(lines)] if lines else []


def _drift(section: Section) -> list[str]:
    """Says so where times in one column were taken under conditions too unlike to compare."""
    spans = []
    for heat in section.heats:
        times_ms = [
            row.speedup.baseline_ms for row in heat.rows if row.speedup and row.speedup.baseline_ms
        ]
        if heat.baseline and heat.baseline.latency_ms:
            times_ms.append(heat.baseline.latency_ms.median)
        if times_ms and max(times_ms) > DRIFT * min(times_ms):
            span = f"{figure(min(times_ms))} to {figure(max(times_ms))} ms"
            spans.append(f"{span} at batch {heat.rows[0].batch_size}")
    note = (
        "The machine drifted: from row to row the baseline took {}. The speed-ups allow for that "
        "and these times do not; a quieter machine gives steadier ones."
    )
    return [note.format(listed(spans))] if spans else []
