"""Turns traces into the rows of an estimate."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from photofinish.errors import RowFailure
from photofinish.estimation import gpus, roofline
from photofinish.estimation.allocator import Peak, peak_of
from photofinish.estimation.calls import time_operators
from photofinish.estimation.largest_batch import largest_batch
from photofinish.estimation.learned.step_time import StepTimeModel
from photofinish.estimation.sharding import on_one_rank
from photofinish.estimation.trace import Case, Hardware, Outline, Trace
from photofinish.estimation.tracing_worker import TracingWorker
from photofinish.measure.progress import Progress
from photofinish.processes.worker import ForkServer
from photofinish.request import STRATEGIES, Destination, Request
from photofinish.results.schema import RECIPE, Estimate, Machine, Row
from photofinish.results.stats import digits
from photofinish.results.writer import MACHINE_ID
from photofinish.scenarios.table import SCENARIOS
from photofinish.scenarios.training.recipes import ESTIMATED, Recipe, swept
from photofinish.storage.cache import digest

SCENARIO = "estimate"
GB = 2**30
# A rank is described by its strategy, if it has one, and by the world size.
Rank = tuple[str | None, int]


class Estimator:
    """Sweeps the recipes, world sizes and batch sizes of a request on one kind of hardware."""

    def __init__(
        self,
        request: Request,
        destination: Destination,
        device: str,
        machine: Machine,
        server: ForkServer,
    ) -> None:
        self._request, self._device, self._server = request, device, server
        self._threads = request.threads or machine.cores or 1
        timed_on = machine.cpu if device == "cpu" else machine.gpu
        self._timed_on = timed_on if destination.time_operators else None
        self._costs: dict[bytes, roofline.Cost | str] = {}
        self._gpu, self._hardware = _hardware(destination, device, self._timed_on)
        self._learned = StepTimeModel(self._gpu) if self._gpu else None
        self._ranks: list[Rank] = [
            (strategy, count)
            for count in sorted(set(destination.world_sizes))
            for strategy in (destination.strategies or STRATEGIES if count > 1 else [None])
        ]

    def rows(self, name: str, tracing: TracingWorker, progress: Progress) -> Iterator[Row]:
        precisions = (ESTIMATED[each] for each in self._request.precisions or ["fp32"])
        if self._gpu and self._hardware.capability < (8, 0):
            precisions = ("fp16" if each == "bf16" else each for each in precisions)
        recipes = swept([Recipe(precision=each) for each in precisions], self._request)
        for index in range(len(tracing.outlines)):
            for recipe in dict.fromkeys(recipes):
                trace = functools.cache(functools.partial(self._trace, tracing, index, recipe))
                for rank in self._ranks:
                    yield from self._rows_by_batch_size(
                        name, tracing, index, recipe, rank, trace, progress
                    )

    def _trace(self, tracing: TracingWorker, index: int, recipe: Recipe, size: int) -> Trace:
        timed = bool(self._timed_on)
        case = Case(recipe=recipe, batch_size=size, hardware=self._hardware, timed=timed)
        return tracing.trace(index, case)

    def _rows_by_batch_size(
        self,
        name: str,
        tracing: TracingWorker,
        index: int,
        recipe: Recipe,
        rank: Rank,
        trace: Callable[[int], Trace],
        progress: Progress,
    ) -> Iterator[Row]:
        """Yields a row for each batch size.

        That a model takes one size only may show only after another size has been tried.
        """

        def peak(traced: Trace) -> Peak:
            return peak_of(on_one_rank(traced, *rank), self._hardware)

        asked = self._request.batch_sizes if isinstance(self._request.batch_sizes, tuple) else ()
        sizes = sorted(set(asked or SCENARIOS[self._request.scenario].batch_sizes))
        found: dict[int, Trace | RowFailure] = {}
        for size in sizes if not tracing.outlines[index].fixed_batch_size else ():
            found[size] = _attempt(trace, size)
        if fixed := tracing.outlines[index].fixed_batch_size:
            found = {fixed: _attempt(trace, fixed)}
        traced = [size for size, each in found.items() if isinstance(each, Trace)]
        largest = None
        if traced and not fixed and self._hardware.capacity_bytes is not None:
            with contextlib.suppress(RowFailure):
                largest = largest_batch(trace, peak, _anchor_sizes(traced))
        for size, each in found.items():
            row = self._planned(name, tracing.outlines[index], recipe, size, rank)
            if isinstance(each, RowFailure):
                yield replace(row, status=each.status, reason=each.reason)
                continue
            row = with_memory(row, each, peak(each), self._hardware)
            estimate = replace(row.estimate or Estimate(), gpu=self._gpu, largest_batch=largest)
            if rank[1] == 1:
                estimate = self._with_times(estimate, each, progress)
            yield _with_epoch(replace(row, estimate=estimate))

    def _planned(self, name: str, outline: Outline, recipe: Recipe, size: int, rank: Rank) -> Row:
        params = outline.params | {key: getattr(recipe, key) for key in RECIPE}
        if strategy := rank[0]:
            params |= {"strategy": strategy, "world_size": rank[1]}
            params["case"] += f", {strategy.upper()} on {rank[1]} GPUs"
        precision = outline.precision_names.get(recipe.precision, recipe.precision)
        return Row(
            id=(own := digest(SCENARIO, name, self._device, size, params)),
            baseline_id=own,
            machine=MACHINE_ID,
            params=params,
            scenario=SCENARIO,
            model=name,
            backend=recipe.name.replace(recipe.precision, precision),
            device=self._device,
            batch_size=size,
            status="ok",
            parameters=outline.parameters,
        )

    def _with_times(self, estimate: Estimate, trace: Trace, progress: Progress) -> Estimate:
        """Adds the step's times. The sum of measured operators is left out if any could not run."""
        if self._learned:
            roofline_ms = roofline.roofline_ms(trace, self._learned.data_sheet)
            estimate = self._learned.with_time(replace(estimate, roofline_ms=roofline_ms), trace)
        if not self._timed_on:
            return estimate
        calls = {each.call for each in trace.operators}
        if new := [call for call in calls if call not in self._costs]:
            self._costs |= self._server.call(time_operators(new, self._device, self._threads))
        costs = {
            call: cost for call in calls if isinstance(cost := self._costs[call], roofline.Cost)
        }
        if untimed := calls - set(costs):
            progress.note(f"There is no time from the operators: {self._costs[untimed.pop()]}")
            return estimate
        operators_ms = roofline.step_ms(trace, lambda each: costs[each.call])
        return replace(estimate, operators_ms=operators_ms, timed_on=self._timed_on)


def with_memory(row: Row, trace: Trace, peak: Peak, hardware: Hardware) -> Row:
    """Returns the row with the trace's peak memory in its fields."""
    estimate = Estimate(
        reserved_bytes=peak.reserved,
        modules=peak.by_module(),
        attention=trace.attention,
        guessed=trace.guessed,
        capacity_bytes=hardware.capacity_bytes,
        fits=peak.fits,
    )
    return replace(
        row, parameters=trace.parameters, estimate_bytes=peak.by_category(), estimate=estimate
    )


def _with_epoch(row: Row) -> Row:
    step_ms = row.estimate and (row.estimate.learned_ms or row.estimate.operators_ms)
    if not (step_ms and (samples := row.params.get("epoch_samples"))):
        return row
    return replace(row, epoch_s=digits(samples / row.batch_size * step_ms / 1e3, 4))


def _hardware(
    destination: Destination, device: str, present: str | None
) -> tuple[str | None, Hardware]:
    """Returns the name of the GPU whose kernels and rates apply, and the hardware to trace for.

    That GPU is the one that was named, or else the one that is present, or else the default.
    """
    gigabytes = destination.memory_gb
    if device == "cpu":
        return None, Hardware(kind="cpu", capacity_bytes=int(gigabytes * GB) if gigabytes else None)
    name = gpus.find_gpu(destination.gpu) if destination.gpu else gpus.like(present or "")
    data_sheet = gpus.data_sheet(name)
    memory_mb = gigabytes * 1024 if gigabytes else data_sheet.memory_mb if destination.gpu else None
    return name, gpus.on_gpu(data_sheet.capability, memory_mb)


def _attempt(trace: Callable[[int], Trace], size: int) -> Trace | RowFailure:
    try:
        return trace(size)
    except RowFailure as failure:
        return failure


def _anchor_sizes(sizes: Sequence[int]) -> tuple[int, int]:
    """Chooses two batch sizes to extrapolate from, preferring those already traced.

    A batch of one is never chosen, since it takes shortcuts of its own.
    """
    *_, first, second = [2, 3, *(size for size in sizes if size > 3)]
    return first, second
