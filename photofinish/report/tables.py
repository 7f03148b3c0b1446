"""A model's tables: a line per variant and a column per batch size."""

from collections import defaultdict
from collections.abc import Callable

from photofinish.report.sections import Heat, Section
from photofinish.report.text import escape, figure, ratio, table
from photofinish.results import MB, Row

UNSOUND = "†"
MEMORY_TIE = 1.01
LABEL_SOURCES = {
    "image": "add `--data FOLDER`, with a folder of images per class, or `--data imagenette`",
    "text": "add `--data FILE.csv`, with text and label columns, or `--data imdb`",
}


def summary(section: Section) -> str:
    def cell(row: Row) -> str | None:
        if row.latency_ms is None:
            return None
        per_sample = f"{figure(row.latency_ms.median / (1 if row.generates else row.samples))} ms"
        if row.speedup is None:
            return per_sample
        return f"{ratio(row.speedup)}{'' if row.speedup.paired else ' unpaired'}, {per_sample}"

    interval = "" if section.from_older_log else " (95% interval)"
    time = "end-to-end latency" if section.generates else "time per sample"
    title = f"Speed-up over the baseline{interval}, and {time}"
    return grid(section, title, cell, lambda heat: heat.leaders)


def latency(section: Section) -> str:
    def cell(row: Row) -> str | None:
        return figure(row.latency_ms.median) if row.latency_ms else None

    title = f"Inference time, {'mean' if section.from_older_log else 'median'} ms per batch"
    return grid(section, title, cell, lambda heat: heat.leaders)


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

    title = "Peak memory, MB above the idle process"
    if section.from_older_log:
        title = "Peak GPU memory, MB, as logged"
    elif any(row.memory_mb and row.memory_mb.max_allocated for row in section.rows):
        title += " (and PyTorch's max_memory_allocated)"
    title += ", and the KV cache's part of it" * section.generates
    return grid(section, title, cell, lambda heat: smallest(section, heat))


def quality(section: Section) -> str:
    kind = section.score_kind
    sign = -1 if kind == "output error" else 1

    def cell(row: Row) -> str | None:
        if (value := section.score(row)) is None or row.quality is None:
            return None
        if kind == "cosine similarity":
            return f"{value:.4f} ({row.quality.output_error or 0:.2g})"
        forms = {
            "F1": "{:.4f}",
            "agreement": "agrees {:.1%}",
            "output error": "output error {:.2g}",
        }
        return forms.get(kind, "{:.4g}").format(value)

    def best(heat: Heat) -> list[Row]:
        scores = {
            r.id: s for r in heat.rows if r.status == "ok" and (s := section.score(r)) is not None
        }
        top = max(scores.values(), key=lambda score: sign * score, default=0.0)
        return [row for row in heat.rows if scores.get(row.id) == top]

    if kind == "cosine similarity":
        text = grid(section, "Cosine similarity with the baseline (and output error)", cell, best)
        return f"{text}\n\n{_why_no_f1(section)}"
    text = grid(
        section, "F1, as logged" if section.from_older_log else "F1, macro average", cell, best
    )
    params = section.rows[0].params
    if section.random_weights:
        return f"{text}\n\nRandom weights have no F1, so the output error alone decides."
    if kind == "F1" or section.from_older_log or not any(row.quality for row in section.rows):
        return text
    if params.get("labelled"):
        return f"{text}\n\nF1 needs a first output with a score for each of two or more classes."
    cure = LABEL_SOURCES.get(str(params.get("task")), "give labelled examples")
    return f"{text}\n\nThere are no labels, so F1 is unknown. For F1, {cure}."


def running_costs(section: Section) -> list[str]:
    """The tables for which there are figures."""
    unit = "samples" if section.trains else "inferences"
    figures: dict[str, Callable[[Row], float | None]] = {
        "Cost of an epoch, in the price's currency": section.cost_per_epoch,
        f"Cost of a million {unit}, in the price's currency": section.cost_per_million,
        "Energy of the whole GPU, mJ per sample": lambda r: r.energy_j and r.energy_j * 1e3,
    }
    if section.generates:
        figures = {
            "Cost of a million new tokens, in the price's currency": section.cost_per_million,
            "Energy of the whole GPU, joules per new token": lambda row: row.joules_per_token,
        }

    def one(title: str, value: Callable[[Row], float | None]) -> str:
        return grid(section, title, lambda r: ((v := value(r)) and figure(v)) or None)

    return [one(title, value) for title, value in figures.items() if any(map(value, section.rows))]


def _why_no_f1(section: Section) -> str:
    qualities = [row.quality for row in section.rows if row.quality]
    if qualities[0].f1 is not None:
        return (
            f"The baseline's F1 of {qualities[0].f1:.4f} does not clearly beat guessing, so these "
            "figures decide. If the model classifies, check `--label-map` and the preprocessing."
        )
    if any(each.agreement is not None for each in qualities):
        return (
            "Nothing shows that the model classifies, so these figures decide. If it does, give "
            "labelled `--data` or add `--outputs classes`."
        )
    return "The model does not classify, so these figures decide."


def peak_mb(row: Row) -> float | None:
    if row.estimates:
        return row.estimate_bytes["total"] / MB if row.estimate_bytes else None
    return row.memory_mb.process_peak if row.memory_mb else None


def smallest(section: Section, heat: Heat) -> list[Row]:
    """The sound row that takes least memory, then those that tie with it."""
    peaks = {row.id: peak for row in heat.rows if (peak := peak_mb(row))}
    rows = [row for row in heat.rows if row.id in peaks and not section.why_unsound(row)]
    rows.sort(key=lambda row: peaks[row.id])
    return [row for row in rows if peaks[row.id] <= peaks[rows[0].id] * MEMORY_TIE]


def grid(
    section: Section,
    title: str,
    cell: Callable[[Row], str | None],
    best: Callable[[Heat], list[Row]] = lambda _: [],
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
