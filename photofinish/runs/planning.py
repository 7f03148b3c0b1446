"""Plans a prepared model's jobs, and tells whether stored rows are of the same model."""

import math
from collections.abc import Iterable, Mapping, Sequence

from photofinish.errors import InputError
from photofinish.measure.jobs import Job
from photofinish.request import Request
from photofinish.results.schema import Row
from photofinish.scenarios.scenario import Prepared, Sweep
from photofinish.scenarios.table import SCENARIOS, planner_of

OUTPUTS = "its outputs"
# A GPU host's CPU, or another library, may round the reference in its own way.
MAX_REFERENCE_ERROR = 0.002


def plan(
    prepared: Prepared,
    request: Request,
    threads: int,
    sizes: Mapping[str, Sequence[int]],
    request_id: str | None = None,
) -> list[Job]:
    sweep = Sweep(request=request, threads=threads, sizes=sizes, request_id=request_id)
    return list(planner_of(prepared).plan(prepared, sweep))


def asked_sizes(prepared: Prepared, request: Request) -> dict[str, list[int]]:
    """Gives the batch sizes for each device. A model that takes only one size always gets it."""
    asked = request.batch_sizes if isinstance(request.batch_sizes, tuple) else ()
    fixed = prepared.fixed_batch_size
    sizes = sorted(
        {*asked, fixed} if fixed else set(asked or SCENARIOS[prepared.scenario].batch_sizes)
    )
    return dict.fromkeys(prepared.devices, sizes)


def differences(planned: Row, row: Row) -> list[str]:
    """Lists the params in which two rows differ, although one model's rows must share them."""
    varying = SCENARIOS[planned.scenario].planner().varying_params
    keys = [key for key in row.params | planned.params if key not in varying]
    return [key for key in keys if row.params.get(key) != planned.params.get(key)]


def has_other_outputs(planned: Row, row: Row) -> bool:
    """Tells whether two baselines' references differ, as when a model reads a changed file."""
    return any(
        now.examples == then.examples
        and math.dist(now.sums, then.sums) > (MAX_REFERENCE_ERROR + 2 * then.noise) * then.scale
        for now, then in zip(planned.reference, row.reference, strict=False)
    )


def refuse_mixing(planned: Row, earlier: Iterable[Row]) -> None:
    """Rows of one model in one file must come from the same weights, data and settings."""
    for row in earlier:
        if (row.scenario, row.model) != (planned.scenario, planned.model):
            continue
        changed = differences(planned, row)
        if "items" in changed and "items" not in row.params:
            raise InputError(
                f"the file's rows for {row.model} are from the first release, which checked "
                "outputs in another way; write to another file"
            )
        if not changed and has_other_outputs(planned, row):
            changed = [OUTPUTS]
        if changed:
            raise InputError(
                f"the file's rows for {row.model} differ from this run's in "
                f"{', '.join(changed)}; repeat their options and files, or write to another file"
            )
