"""The training scenario's functions that run in workers."""

from contextlib import AbstractContextManager
from pathlib import Path

from photofinish.measure.clock import Workload
from photofinish.processes.remote import remote
from photofinish.scenarios.training.specs import RowSpec


@remote
def open_workload(spec: RowSpec, artifact: Path = Path()) -> AbstractContextManager[Workload]:
    from photofinish.scenarios.training import workload

    return workload.open_workload(spec, artifact)


@remote
def open_first_rank(
    spec: RowSpec, team: str, artifact: Path = Path()
) -> AbstractContextManager[Workload]:
    from photofinish.scenarios.training import distributed

    return distributed.open_workload(spec, team, artifact)


@remote
def follow_first_rank(spec: RowSpec, team: str, rank: int, threads: int) -> None:
    from photofinish.scenarios.training import distributed

    distributed.follow(spec, team, rank, threads)
