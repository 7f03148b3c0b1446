"""The tables of inference rows: their latency, and their metric or what stands in for it."""

from photofinish.report.metrics import estimate_text
from photofinish.report.scenarios.view import RankedView
from photofinish.report.sections import AGREEMENT, COSINE, Section
from photofinish.report.tables import best_rows, grid, metric_table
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
    criterion = section.criterion

    def cell(row: Row) -> str | None:
        if row.quality is None or (value := criterion.value(row.quality)) is None:
            return None
        if criterion is COSINE:
            return f"{value:.4f} ({row.quality.output_error or 0:.2g})"
        if criterion is not AGREEMENT:
            return f"output error {value:.2g}"
        if (loss := row.quality.estimated_loss) and value < 1:
            return f"agrees {value:.1%}, est. loss {estimate_text(loss.value)}"
        return f"agrees {value:.1%}"

    f1_title = "F1, as logged" if section.from_older_log else "F1, macro average"
    if criterion.metric:
        return metric_table(section, criterion.metric, {"f1": f1_title}.get(criterion.metric))
    cosine_title = "Cosine similarity with the baseline (and output error)"
    title = cosine_title if criterion is COSINE else f1_title
    return grid(section, title, cell, lambda group: best_rows(group, criterion))


def quality_note(section: Section) -> str | None:
    params = section.rows[0].params
    if section.criterion.metric:
        return None
    if params.get("pipeline") and not section.random_weights:
        if section.metrics:
            return (
                "The baseline's score does not clearly beat guessing, so these figures decide too. "
                "Check the labels, or score more examples."
            )
        return "There are no labels, so these figures decide. For a score, give labelled `--data`."
    if section.criterion is COSINE:
        return _why_no_f1(section)
    if section.random_weights:
        return "Random weights have no F1, so the output error alone decides."
    if section.from_older_log or not any(row.quality for row in section.rows):
        return None
    if params.get("labelled"):
        return "F1 needs a first output with a score for each of two or more classes."
    cure = LABEL_SOURCES.get(str(params.get("task")), "give labelled examples")
    return f"There are no labels, so F1 is unknown. For F1, {cure}."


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
    quality_note=quality_note,
    score_title="F1",
    units="inferences",
    exports=True,
    row_options=("prune", "prune_method"),
)
