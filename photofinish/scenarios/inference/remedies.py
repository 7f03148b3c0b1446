"""Finds the remedies for a slow baseline among the run's other rows, which have tried them."""

from collections.abc import Callable, Iterator

from photofinish.measure.diagnosis import HELPED_BY_A_LARGER_BATCH, LARGER, best_larger
from photofinish.measure.jobs import Job
from photofinish.results import ranking
from photofinish.results.schema import Bound, Row
from photofinish.results.writer import ResultFile
from photofinish.scenarios.inference.specs import Prepared

FEWER_BITS = "compute in fewer bits", lambda row: row.ran.get("precision") != "fp32"
FUSED = "use a runtime that fuses operators", lambda row: row.ran.get("fuses", True)
REMEDIES: dict[str, list[tuple[str, Callable[[Row], bool]]]] = {
    "launch": [("replay a CUDA graph", lambda row: row.replays_graph), FUSED],
    "compute": [FEWER_BITS],
    "bandwidth": [FUSED, FEWER_BITS],
    "capacity": [FEWER_BITS],
}


def trials(
    bound: Bound, job: Job, prepared: Prepared, file: ResultFile
) -> Iterator[tuple[str, Row]]:
    others = [
        row
        for row in file.rows.values()
        if row.baseline_id == job.row.id and not (row.is_baseline or row.params.get("pruning"))
    ]
    for action, applies in REMEDIES.get(bound, ()):
        if best := ranking.leaders(list(filter(applies, others)), file.finals, file.limits):
            others.remove(best[0])
            yield action, best[0]
    if bound in HELPED_BY_A_LARGER_BATCH and (larger := best_larger(job.row, file.rows.values())):
        yield LARGER, larger
