"""The Ray actor on a GPU or a node. It acts as a run's parent there, one group at a time."""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import ray

from photofinish import __version__
from photofinish.cluster.bundle import FileBundle, unpack
from photofinish.errors import InputError, RowFailure
from photofinish.measure.jobs import Job
from photofinish.measure.options import MeasureOptions
from photofinish.measure.progress import Progress
from photofinish.processes.worker import ForkServer
from photofinish.request import Request
from photofinish.results.schema import Machine, Results, Row
from photofinish.results.writer import MACHINE_ID, ResultFile
from photofinish.runs.batch_search import searched_sizes
from photofinish.runs.planning import asked_sizes, plan
from photofinish.runs.run import check, complete, prepare, threads_for
from photofinish.runs.server import start_server
from photofinish.scenarios.scenario import Preparation, Prepared
from photofinish.storage import cache


@dataclass(frozen=True, kw_only=True)
class Order:
    """One model of a request on one device. `chunks` hold its files in Ray's object store."""

    bundle: FileBundle
    chunks: tuple[Any, ...]
    model: str
    device: str
    measure_options: MeasureOptions
    request_id: str

    @property
    def key(self) -> tuple[str, str, str]:
        return self.request_id, self.model, self.device


@dataclass(frozen=True)
class _Ready:
    request: Request
    prepared: Prepared
    machine: Machine


class Outline(NamedTuple):
    """The planned rows with any search for their batch sizes, and what the user should know."""

    planned: Results
    notes: Sequence[str]


def group_of(row: Row) -> tuple[str, ...]:
    """Identifies a row's group in the same way on every machine, which its id does not."""
    return row.scenario, row.model, row.device, row.setting, row.group_label


class Agent:
    """Measures groups on one GPU or node.

    Its results use the machine id `m1`, and it returns errors instead of raising them.
    """

    def __init__(
        self, cpus: int, on_gpu: bool, environment: Mapping[str, str], verbose: bool
    ) -> None:
        os.environ.update({**environment, **({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})})
        self._cpus, self._verbose = cpus, verbose
        self._devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",") if on_gpu else ["cpu"]
        self._lasting, self._for_model = contextlib.ExitStack(), contextlib.ExitStack()
        self._server: ForkServer | None = None
        self._roots: dict[tuple[Any, ...], Path] = {}
        self._ready: dict[tuple[str, ...], _Ready] = {}

    def version(self) -> str:
        return __version__

    def outline(self, order: Order, earlier: Results) -> Outline | Exception:
        try:
            with self._turn(order, earlier) as (ready, server, file, progress):
                request, prepared = ready.request, ready.prepared
                sizes = asked_sizes(prepared, request)[order.device]
                if request.batch_sizes == "auto" and not prepared.fixed_batch_size:
                    threads = threads_for(request, ready.machine)
                    sizes = searched_sizes(
                        prepared, request, threads, server, file, order.measure_options, progress
                    )[order.device]
                rows = [job.row for job in _jobs(order, ready, sizes)]
                return Outline(replace(file.results, rows=rows), prepared.notes)
        except (InputError, RowFailure) as error:
            return error

    def group(
        self, order: Order, planned: Row, min_size: int, earlier: Results
    ) -> Results | Exception:
        """Measures the group that holds `planned`.

        It reuses that group's finished rows if they came from identical hardware.
        """
        try:
            with self._turn(order, earlier) as (ready, server, file, progress):
                jobs = _jobs(order, ready, sorted({min_size, planned.batch_size}))
                own = [job for job in jobs if group_of(job.row) == group_of(planned)]
                smaller = [
                    job
                    for job in jobs
                    if job.row.is_baseline and job.row.batch_size < planned.batch_size
                ]
                complete(
                    own, ready.prepared, server, file, order.measure_options, progress, smaller
                )
                return file.results
        except (InputError, RowFailure) as error:
            return error

    def close(self) -> None:
        self._for_model.close()
        self._lasting.close()

    @contextlib.contextmanager
    def _turn(
        self, order: Order, earlier: Results
    ) -> Iterator[tuple[_Ready, ForkServer, ResultFile, Progress]]:
        """Locks the hardware and prepares the model.

        Ray treats two nodes on one host as separate hardware, so they must take turns.
        """
        with contextlib.ExitStack() as stack:
            for device in sorted(self._devices):
                stack.enter_context(
                    cache.lock(f"device-{cache.digest(socket.gethostname(), device)}")
                )
            self._server = self._server or self._lasting.enter_context(start_server(self._verbose))
            if order.key not in self._ready:
                self._ready = {}
                self._ready[order.key] = self._prepare(order, self._server)
            ready = self._ready[order.key]
            if list(earlier.machines.values()) != [ready.machine]:
                earlier = replace(earlier, rows=[], finals=[])
            start = replace(earlier, machines={MACHINE_ID: ready.machine})
            file = ResultFile(stack.enter_context(cache.scratch()) / "group.json", start)
            yield ready, self._server, file, stack.enter_context(contextlib.closing(Progress()))

    def _prepare(self, order: Order, server: ForkServer) -> _Ready:
        self._for_model.close()
        request = order.bundle.unpacked(self._root(order.chunks))
        _, devices, machine = check(request, server)
        if order.device != "cpu" and not machine.gpu:
            raise RowFailure("failed", f"PyTorch cannot use the GPU of {socket.gethostname()}")
        machine = replace(machine, cores=min(machine.cores or 1, self._cpus))
        folder = self._for_model.enter_context(cache.scratch())
        (name,), _, _ = check(replace(request, models=(order.model,)), server)
        preparation = Preparation(
            name=name, request=request, devices=devices, machine=machine, folder=folder
        )
        prepared = prepare(preparation, server, order.measure_options.timeout_s)
        return _Ready(request, _as_spelled(prepared, order.bundle.spelled), machine)

    def _root(self, chunks: tuple[Any, ...]) -> Path:
        if chunks not in self._roots:
            folder = self._lasting.enter_context(cache.scratch())
            with (archive := folder / "bundle.tar").open("wb") as file:
                file.writelines(map(ray.get, chunks))
            unpack(archive, folder / "root")
            archive.unlink()
            self._roots[chunks] = folder / "root"
        return self._roots[chunks]


def _jobs(order: Order, ready: _Ready, sizes: Sequence[int]) -> list[Job]:
    threads = threads_for(ready.request, ready.machine)
    jobs = plan(ready.prepared, ready.request, threads, {order.device: sizes}, order.request_id)
    return [job for job in jobs if job.row.device == order.device]


def _as_spelled(prepared: Any, spelled: Mapping[str, str]) -> Any:
    """Restores paths as the user wrote them, so that rows get the ids of a local run."""
    changed = {"name": spelled.get(prepared.name, prepared.name)}
    if params := vars(prepared).get("params"):
        changed["params"] = {k: spelled.get(str(v), v) for k, v in params.items()}
    if pruned := vars(prepared).get("pruned"):
        changed["pruned"] = _as_spelled(pruned, spelled)
    return replace(prepared, **changed)
