"""Spreads requests over a cluster, group by group, and gathers their rows into result files."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from photofinish.cluster.agent import Order, Outline, group_of
from photofinish.cluster.bundle import bundle_of, pack
from photofinish.cluster.pool import Pool, Task, slots
from photofinish.errors import InputError, RowFailure
from photofinish.measure.options import MeasureOptions
from photofinish.measure.progress import Progress
from photofinish.measure.schedule import FINISHED
from photofinish.request import Request
from photofinish.results.schema import Results, Row
from photofinish.results.writer import MACHINE_ID, ResultFile
from photofinish.runs.planning import refuse_mixing
from photofinish.runs.run import record
from photofinish.scenarios.table import SCENARIOS
from photofinish.storage import cache
from photofinish.storage.paths import data_folder, shortest

CHUNK_BYTES = 2**26


def spread(
    runs: Sequence[tuple[Request, MeasureOptions, ResultFile]],
    environment: Mapping[str, str],
    verbose: bool,
) -> Iterator[tuple[ResultFile, str, str]]:
    """Yields the file, scenario and name of each model that has rows, once all are done.

    A model that cannot be prepared does not stop the others; its error is raised at the end.
    """
    orders: dict[int, list[tuple[Order, ResultFile]]] = collections.defaultdict(list)
    sent = functools.cache(_sent)
    for request, measure_options, file in runs:
        bundle, paths = bundle_of(replace(request, devices=_devices(request, measure_options)))
        order = functools.partial(
            Order,
            bundle=bundle,
            chunks=sent(paths),
            measure_options=measure_options,
            request_id=record(request, file),
        )
        for device in bundle.request.devices:
            gpus = 0 if device == "cpu" else SCENARIOS[request.scenario].max_processes(request)
            if not any(slots(gpus)):
                wanted = f"{gpus} GPU(s) and a CPU" if gpus else "a CPU"
                raise InputError(f"no node of the cluster has {wanted}; see `ray status`")
            models = dict.fromkeys(bundle.request.models)
            orders[gpus] += [(order(model=model, device=device), file) for model in models]
    with contextlib.closing(Progress()) as progress:
        gatherer = _Gatherer(progress)
        _note_unsent_data([request for request, _, _ in runs], progress)
        for gpus in sorted(orders, reverse=True):
            with contextlib.closing(Pool(gpus, environment, verbose, progress)) as pool:
                pool.tasks += [gatherer.outline(pool, *each) for each in orders[gpus]]
                pool.work()
    yield from gatherer.models
    if gatherer.refused:
        raise gatherer.refused[0]


def _devices(request: Request, measure_options: MeasureOptions) -> tuple[str, ...]:
    if measure_options.profile:
        raise InputError("profiles would stay on the nodes; leave out --profile or --ray")
    if any(":" in each for each in request.devices):
        raise InputError("on a cluster, Ray chooses the GPU; give --device cuda")
    usual = "cuda" if any(slots(1)) else "cpu"
    return tuple(dict.fromkeys(usual if each == "auto" else each for each in request.devices))


def _note_unsent_data(requests: Sequence[Request], progress: Progress) -> None:
    """Says that the data folder is not sent, since a local run would score on it unasked."""
    found = next((val for depth in ("", "*/") for val in data_folder().glob(f"{depth}val/")), None)
    if found and not all(
        each.data or each.random_weights or not _takes_data(each) for each in requests
    ):
        progress.note(f"{shortest(found.parent)} goes to the nodes only if --data names it.")


def _takes_data(request: Request) -> bool:
    sections = SCENARIOS[request.scenario].options.values()
    return any(option.dest == "data" for section in sections for option in section)


def _sent(paths: tuple[Path, ...]) -> tuple[Any, ...]:
    with cache.scratch() as folder:
        pack(paths, archive := folder / "bundle.tar")
        with archive.open("rb") as file:
            return tuple(map(ray.put, iter(functools.partial(file.read, CHUNK_BYTES), b"")))


class _Gatherer:
    """Collects the agents' rows.

    A group's rows enter a file all at once, so a group that is measured again after a lost node is
    never doubled.
    """

    def __init__(self, progress: Progress) -> None:
        self.models: dict[tuple[ResultFile, str, str], None] = {}
        self.refused: list[Exception] = []
        self._progress, self._done, self._count = progress, 0, 0

    def outline(self, pool: Pool, order: Order, file: ResultFile) -> Task:
        def finish(found: Outline | Exception, _: str) -> None:
            try:
                if isinstance(found, Exception):
                    raise found
                for note in found.notes:
                    self._progress.note(f"{model}: {note}")
                pool.tasks += self._groups(order, found.planned, file)
            except (InputError, RowFailure) as error:
                self._progress.note(f"Leaving out {model}: {error}")
                self.refused.append(error)

        model = order.bundle.spelled.get(order.model, order.model)
        self._progress.note(f"Preparing {model} for {order.device}")
        known = Results(searches=file.searches, rows=[])
        return Task(order=order, start=lambda at: at.outline.remote(order, known), finish=finish)

    def _groups(self, order: Order, outline: Results, file: ResultFile) -> list[Task]:
        _refuse_mixing(outline, file)
        file.searches += [
            each
            for each in outline.searches
            if each not in file.searches and each.device == order.device
        ]
        planned, stored = _by_group(outline.rows), _by_group(file.results.rows)
        min_size, first = min(row.batch_size for row in outline.rows), outline.rows[0]
        self.models[file, first.scenario, first.model] = None
        tasks = [
            self._group(order, replace(outline, rows=rows), min_size, file)
            for group, rows in planned.items()
            if not _is_finished(rows, stored.get(group, []))
        ]
        self._count += len(tasks)
        return tasks

    def _group(self, order: Order, planned: Results, min_size: int, file: ResultFile) -> Task:
        first = planned.rows[0]

        def stored() -> list[Row]:
            rows = file.rows.values()
            return [r for r in rows if r.model == first.model and group_of(r) == group_of(first)]

        def start(agent: Any) -> Any:
            ids = {row.id for row in stored()}
            earlier = Results(
                limits=file.limits,
                machines={row.machine: file.machines[row.machine] for row in stored()},
                finals=[final for final in file.finals if final.first in ids],
                rows=stored(),
            )
            return agent.group.remote(order, first, min_size, earlier)

        def finish(found: Results | Exception, node: str) -> None:
            if isinstance(found, Exception):
                if stored():
                    self.refused.append(found)
                    return
                rows = [replace(row, status="failed", reason=str(found)) for row in planned.rows]
                found = replace(planned, rows=rows)
            _refuse_mixing(found, file)
            machine = file.id_of(found.machines[MACHINE_ID])
            rows = [replace(row, machine=machine, node=row.node or node) for row in found.rows]
            file.add(rows, found.finals, instead_of=stored())
            self._done += 1
            count = f"{self._done}/{self._count}"
            self._progress.note(f"{count:>5} {first.model}, {first.group_label}, on {node}")

        return Task(order=order, start=start, finish=finish)


def _by_group(rows: Sequence[Row]) -> dict[tuple[str, ...], list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[group_of(row)].append(row)
    return groups


def _is_finished(planned: Sequence[Row], stored: Sequence[Row]) -> bool:
    statuses = {row.name: row.status for row in stored}
    return all(statuses.get(row.name) in (*FINISHED, row.status) for row in planned)


def _refuse_mixing(found: Results, file: ResultFile) -> None:
    """Refuses rows of a changed model.

    Only identical machines are compared, since others may compute other random weights and are
    reported apart.
    """
    alike = [name for name, each in file.machines.items() if each == found.machines[MACHINE_ID]]
    refuse_mixing(found.rows[0], (row for row in file.rows.values() if row.machine in alike))
