"""The tables of inference rows: their latency, and F1 or what stands in for it."""

from photofinish.report.scenarios.view import RankedView
from photofinish.report.sections import RowGroup, Section
from photofinish.report.tables import grid
from photofinish.report.text import figure
from photofinish.results.schema import Row

LABEL_SOURCES = {
    "image": "add `--data FOLDER`, with a folder of images per class, or `--data imagenette`",
    "text": "add `--data FILE.csv`, with text and label columns, or `--data imdb`",
}


def latency(section: Section) -> list[str]:
    def cell(row: Row) -> str | None:
        return figure(row.latency_ms.median) if row.latency_ms else None

    title = f"Inference time, {'mean' if section.from_older_log else 'median'} ms per batch"
    return [grid(section, title, cell, lambda group: group.leaders)]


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

    def best(group: RowGroup) -> list[Row]:
        scores = {
            r.id: s for r in group.rows if r.status == "ok" and (s := section.score(r)) is not None
        }
        top = max(scores.values(), key=lambda score: sign * score, default=0.0)
        return [row for row in group.rows if scores.get(row.id) == top]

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


VIEW = RankedView(
    timings=latency,
    quality=quality,
    score="F1",
    value=lambda quality: quality.f1,
    units="inferences",
    exports=True,
)
