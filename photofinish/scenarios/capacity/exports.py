"""Writes the exports of the first stage's rows as they are needed, and starts pools of them."""

import contextlib

import psutil

from photofinish.errors import InputError, RowFailure
from photofinish.quality.check import ERROR_LIMITS
from photofinish.results.schema import MB, Machine, Row
from photofinish.scenarios.capacity.calls import Service
from photofinish.scenarios.capacity.pool import Pool, start_pool
from photofinish.scenarios.capacity.settings import Goal, Setting
from photofinish.scenarios.scenario import REQUESTS_FILE, FirstStage
from photofinish.scenarios.variants import arithmetic

MAX_MEMORY_SHARE = 0.9


class Exports:
    def __init__(self, first: FirstStage, machine: Machine, goal: Goal) -> None:
        self._first, self._machine, self._goal = first, machine, goal
        self._services: dict[str, Service] = {}
        self._errors_of_short_batches: dict[str, float] = {}

    def pool(self, source: Row, setting: Setting) -> contextlib.AbstractContextManager[Pool]:
        self._refuse_if_too_large(source, setting)
        first = self._first
        if source.id not in self._services:
            export = first.folder / f"export-{source.id}"
            try:
                import_path = first.pack(source, export).import_path
            except InputError as error:
                raise RowFailure("unavailable", str(error)) from None
            self._services[source.id] = Service(
                export=export,
                requests=first.folder / REQUESTS_FILE,
                device=source.device,
                import_path=import_path,
                model_only=self._goal.model_only,
            )
        return start_pool(first.server, self._services[source.id], setting, first.options.timeout_s)

    def fault_of_short_batches(self, source: Row, pool: Pool) -> str | None:
        """Checks partly filled batches, since the first stage checked only full ones."""
        if source.batch_size == 1 or (source.quality and source.quality.unchecked):
            return None
        errors = self._errors_of_short_batches
        if source.id not in errors:
            errors[source.id] = pool.workers[0].ask("error_of_short_batches", source.batch_size)
        limit = ERROR_LIMITS[arithmetic(source.ran["precision"], source.device)]
        if errors[source.id] <= limit:
            return None
        return (
            f"its answers depend on the other requests in a batch: short batches have an output "
            f"error of {errors[source.id]:.2g}, past the limit of {limit:g}"
        )

    def _refuse_if_too_large(self, source: Row, setting: Setting) -> None:
        memory, on_gpu = source.memory_mb, source.device != "cpu"
        if setting.instances == 1 or memory is None or self._first.options.force:
            return
        each_mb = (memory.process_peak or memory.max_allocated or 0) + on_gpu * (memory.idle or 0)
        free_mb = self._machine.gpu_memory_mb if on_gpu else psutil.virtual_memory().available / MB
        if free_mb and (needed_mb := setting.instances * each_mb) > MAX_MEMORY_SHARE * free_mb:
            reason = f"its instances need about {needed_mb:,.0f} MB; --force tries them anyway"
            raise RowFailure("oom", reason)
