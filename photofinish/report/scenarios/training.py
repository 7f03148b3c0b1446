"""The tables of training rows, and what they cannot vouch for."""

from collections.abc import Iterator

from photofinish.report.scenarios.view import Quantity, RankedView
from photofinish.report.sections import Section
from photofinish.report.tables import grid
from photofinish.report.text import duration, figure
from photofinish.results.schema import PHASES, Row


def phases(section: Section) -> list[str]:
    title = "Samples/s"
    if any(row.tokens_per_s for row in section.rows):
        title += " (tokens/s)"
    if any(row.epoch_s for row in section.rows):
        title += ", and the time of an epoch"
    return [
        grid(section, title, _rates, lambda group: group.leaders),
        grid(section, f"Step, median ms: {' + '.join(PHASES)}", _phases),
    ]


def quality(section: Section) -> str:
    def cell(row: Row) -> str | None:
        if not (row.quality and (losses := row.quality.losses)):
            return None
        ends = (losses[0], losses[-1])
        return " → ".join("not finite" if loss is None else f"{loss:.4g}" for loss in ends)

    return grid(section, "Loss in the first and the last of a few steps on one batch", cell)


def facts(section: Section) -> dict[str, object]:
    params = section.rows[0].params
    how = "through a DataLoader" if params.get("loader") else "ready in memory"
    return {
        "Trained on": f"{params.get('dataset')}, {how}",
        "Samples in an epoch": params.get("epoch_samples"),
        "Loss": params.get("loss"),
        "Optimizer": params.get("optimizer"),
    }


def doubts(winner: Row) -> Iterator[str]:
    if not winner.is_baseline and winner.quality and winner.quality.output_error is None:
        yield "The baseline did not run at this batch, so the loss is only known to be finite."
    elif not winner.is_baseline:
        yield "The loss was checked over a few steps, which cannot show how a run converges."
    if winner.processes > 1 and winner.device == "cpu":
        yield "One process had only one rank's threads, and may be faster with all of them."
    if not winner.params.get("loader"):
        yield "The batches were ready in memory, so no loader held it back; give --data."


def _rates(row: Row) -> str | None:
    if not row.throughput:
        return None
    text = figure(row.throughput) + (f" ({figure(row.tokens_per_s)})" if row.tokens_per_s else "")
    return f"{text}, {duration(row.epoch_s)}" if row.epoch_s else text


def _efficiency(row: Row) -> float | None:
    return row.scaling.efficiency.value if row.scaling and row.scaling.efficiency else None


def _phases(row: Row) -> str | None:
    if not (row.latency_ms and row.phases_ms):
        return None
    digits = 2 if row.latency_ms.median < 10 else 1
    parts = (f"{row.phases_ms.get(name, 0):,.{digits}f}" for name in PHASES)
    return f"{figure(row.latency_ms.median)}: {' + '.join(parts)}"


VIEW = RankedView(
    timings=phases,
    quality=quality,
    time_title="Step time",
    rates=(
        Quantity("Samples/s", lambda row: row.throughput, best=lambda group: group.leaders),
        Quantity("Scaling efficiency", _efficiency, "{:.0%}".format, optional=True),
    ),
    names_bottleneck=True,
    score_title="last loss",
    score_value=lambda quality: quality.losses[-1] if quality.losses else None,
    units="samples",
    scored=None,
    objectives=("throughput",),
    row_options=(
        *("precisions", "workers", "compile", "fused", "channels_last", "checkpointing"),
        *("optimizers", "processes", "strategies"),
    ),
    facts=facts,
    doubts=doubts,
    rate=lambda row: f"{figure(row.throughput)} samples/s" if row.throughput else None,
)
