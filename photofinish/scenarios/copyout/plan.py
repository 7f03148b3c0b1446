"""Plans a job for each layout and method of the copy-out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from photofinish.interfaces import Variant
from photofinish.measure.calls import nothing_to_build
from photofinish.measure.jobs import Job, Outputs, Timed, planned_row
from photofinish.request import MADE_UP, Request
from photofinish.results import stats
from photofinish.results.schema import Quality, Row
from photofinish.scenarios.copyout import calls
from photofinish.scenarios.copyout.layouts import (
    CEILING,
    Layout,
    check_leaves_shapes_to,
    made_up,
    methods_for,
    of_blocks,
)
from photofinish.scenarios.scenario import Planner, Sweep
from photofinish.storage.cache import digest

# A method that makes a view of each shard takes seconds a call at this many.
MAX_PIECES = 2**20
BY_PIECE = ("split-cat", "foreach")


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """The layouts for each device. `lacks` says why a device cannot run a method."""

    scenario: ClassVar[str] = "copyout"
    name: str
    layouts: dict[str, list[Layout]]
    methods: list[str]
    lacks: dict[tuple[str, str], str | None]
    notes: Sequence[str] = ()
    fixed_batch_size: int = 1
    example_bytes: int = 0

    @property
    def devices(self) -> list[str]:
        return list(self.layouts)


def plan(prepared: Prepared, sweep: Sweep) -> Iterator[Job]:
    """Plans with the plain copy as the baseline, so that shares of it come from paired rounds."""

    def job(device: str, layout: Layout, method: str) -> Job:
        params = {"threads": sweep.threads} | layout.params
        place = (Prepared.scenario, prepared.name, device, params)
        reason = prepared.lacks.get((device, method))
        if method in BY_PIECE and (pieces := len(layout.shards) * layout.world_size) > MAX_PIECES:
            reason = f"it would make {pieces:,} views in each call, and {MAX_PIECES:,} is the most"
        row = planned_row(
            reason,
            id=digest(place, method),
            baseline_id=digest(place, CEILING),
            params=params,
            scenario=Prepared.scenario,
            model=prepared.name,
            backend=method,
            device=device,
            batch_size=1,
            bytes=layout.bytes,
            request=sweep.request_id,
        )
        return Job(
            row=row,
            threads=sweep.threads,
            build=nothing_to_build(),
            workload=calls.open_workload(layout, method, device),
            judge=judge,
            figures=figures,
            stands_alone=True,
            watch_s=0,
        )

    return (
        job(device, layout, method)
        for device, layouts in prepared.layouts.items()
        for layout in layouts
        for method in prepared.methods
    )


def judge(outputs: Outputs, *_: Outputs) -> tuple[Quality, str | None]:
    right = outputs[0][:]
    fault = f"{(right == 0).sum()} of its {len(right)} outputs do not hold the gathered bytes"
    return Quality(examples=len(right)), None if right.all() else fault


def figures(row: Row, timed: Timed, _: Timed | None) -> Row:
    cpu_ms, gpu_ms = timed.extra or (stats.latency(timed.calls_ms).median, None)
    return replace(
        row,
        gb_per_s=stats.digits((row.bytes or 0) * (row.throughput or 0) / 1e9, 4),
        share_of_copy=row.speedup.value if row.speedup else None,
        cpu_ms=stats.digits(cpu_ms, 4),
        gpu_ms=gpu_ms and stats.digits(gpu_ms, 4),
    )


def unbuilt(
    name: str, request: Request, devices: Sequence[str], _: Mapping[str, Variant]
) -> Prepared:
    """Stands in for a model with one block, on devices that can run every method."""
    found = {device: made_up(request, device) for device in devices}
    if name != MADE_UP:
        check_leaves_shapes_to(name, request)
        found = dict.fromkeys(devices, of_blocks({"block": [(1,)]}, request)[:1])
    return Prepared(name=name, layouts=found, methods=methods_for(request), lacks={})


PLANNER = Planner(
    plan=plan,
    unbuilt=unbuilt,
    case_of=lambda row: row.group_label if row.model == MADE_UP else "each of its blocks",
    varying_params=("layout", "parameters", "dtypes", "world_size"),
)
