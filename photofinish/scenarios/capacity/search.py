"""Searches the settings of each device: it simulates many, and measures the few best."""

import contextlib
import functools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

from photofinish.errors import OutOfTime, RowFailure
from photofinish.measure.jobs import failed_row
from photofinish.measure.schedule import FINISHED
from photofinish.results.schema import Row
from photofinish.scenarios.capacity import candidates, load, rows
from photofinish.scenarios.capacity.exports import Exports
from photofinish.scenarios.capacity.pool import Pool
from photofinish.scenarios.capacity.rate_search import MIN_REQUESTS, RateSearch
from photofinish.scenarios.capacity.settings import Goal, Setting
from photofinish.scenarios.capacity.simulation import Simulation
from photofinish.scenarios.scenario import FirstStage

# At most this many settings are measured, usually those predicted to reach this share of the best.
MAX_FINALISTS, MIN_FINALIST_SHARE = 3, 0.8
# A wait must gain this much in the simulation, since it costs latency when traffic is light.
MIN_GAIN_OF_WAIT = 1.02


@dataclass(frozen=True)
class Prediction:
    """A setting's simulated capacity, and the median time of its smallest batch."""

    source: Row
    setting: Setting
    rate: float = 0
    unloaded_ms: float = 0


def measure(first: FirstStage) -> None:
    """Adds the rows of every device on which the first stage's baseline ran."""
    baselines = [row for row in first.rows if row.is_baseline]
    ran = {row.device: row for row in reversed(baselines) if row.status == "ok"}
    if not ran:
        tried = next((row for row in baselines if row.status != "unavailable"), baselines[0])
        raise RowFailure("failed", f"{tried.name} gave nothing to serve: {tried.reason}")
    for baseline in ran.values():
        Search(first, baseline).run()


class Search:
    """The search on one device. `source` is the first stage's baseline at the smallest batch."""

    def __init__(self, first: FirstStage, source: Row) -> None:
        self._first, self._file, self.goal = first, first.file, Goal.of(first.request)
        machine = first.file.machines[source.machine]
        self.cores, self.exports = machine.cores or 1, Exports(first, machine, self.goal)
        own = [row for row in first.rows if row.device == source.device]
        self.sound = candidates.sound_rows(own, self._file.limits)
        self._baseline = Prediction(
            source, candidates.setting_for(source, 1, self.goal, self.cores)
        )
        self._baseline_id = rows.planned(source, self._baseline.setting, self.goal, None).id

    def run(self) -> None:
        """Measures the best predicted settings, and then the baseline that they are compared to."""
        held, is_complete = 0, self._is_complete()
        for each in () if is_complete else self._finalists():
            if held < MAX_FINALISTS or self._first.options.thorough:
                held += self._measured(each, is_leader=True).status == "ok"
        baseline = self._measured(self._baseline, is_leader=not held)
        if not is_complete:
            self._repeat_winner()
        own = [replace(row, request=self._first.request_id) for row in self._own_rows()]
        self._file.add([rows.with_speedup(row, baseline) for row in own])

    def _finalists(self) -> Iterator[Prediction]:
        """Yields the settings to measure, from the best prediction down.

        A weaker one is yielded too if the better ones have failed, or held less than it promises.
        """
        thorough = self._first.options.thorough
        sources = self.sound if thorough else candidates.shortlist(self.sound, self.goal)
        found = [each for source in sources for each in self._predictions(source, thorough)]
        found.sort(key=lambda each: (-each.rate, each.unloaded_ms))
        for each in found:
            best = max((row.requests_per_s or 0 for row in self._own_rows()), default=0)
            is_close = each.rate >= MIN_FINALIST_SHARE * found[0].rate > 0
            if is_close or each.rate > best or not any(r.status == "ok" for r in self._own_rows()):
                yield each

    def _predictions(self, source: Row, thorough: bool) -> Iterator[Prediction]:
        """Adds instances while they gain something, and gives each number of them its best wait."""
        previous = 0.0
        for setting in candidates.settings_for(source, self.goal, self.cores):
            planned = self._planned(source, setting)
            self._first.progress.show(f"timing {source.name}", planned)
            try:
                with self.exports.pool(source, setting) as pool:
                    if fault := self.exports.fault_of_short_batches(source, pool):
                        self._file.add_row(replace(planned, status="wrong", reason=fault))
                        return
                    times_ms = load.profile(pool, setting, self.goal.trial_s)
            except RowFailure as failure:
                if not self._finished(planned):
                    self._add_failed(planned, failure)
                return
            best = Prediction(source, setting, 0, statistics.median(times_ms[1]))
            for each in candidates.with_waits(setting, self.goal):
                rate = Simulation(each, times_ms).capacity(self.goal.max_p99_ms)
                if rate > MIN_GAIN_OF_WAIT * best.rate:
                    best = replace(best, setting=each, rate=rate)
            yield best
            if best.rate <= candidates.MIN_GAIN * previous and not (
                thorough or self.goal.instances
            ):
                return
            previous = best.rate

    def _measured(self, prediction: Prediction, is_leader: bool) -> Row:
        """Measures a setting and stores its row, unless the file has it already."""
        source, setting = prediction.source, prediction.setting
        row = self._planned(source, setting)
        if self._finished(row):
            return self._file.rows[row.id]
        try:
            with self.exports.pool(source, setting) as pool:
                row = self.measure_on(pool, row, is_leader)
        except RowFailure as failure:
            return self._add_failed(row, failure)
        self._file.add_row(row)
        self._first.progress.note(
            f"{row.requests_per_s:>7,g} requests/s: {row.name} on {row.device}, {row.group_label}"
        )
        return row

    def _repeat_winner(self) -> None:
        """Repeats the winner's trial, to show drift that back-to-back trials would miss."""
        row = max(self._own_rows(), key=lambda each: each.requests_per_s or 0)
        source = next((each for each in self.sound if each.id == row.based_on), None)
        if not (row.capacity and source) or row.is_baseline:
            return
        setting = rows.setting_of(row)
        try:
            with self.exports.pool(source, setting) as pool:
                times_ms = load.profile(pool, setting, self.goal.trial_s)
                if (search := self._rate_search(pool, row, times_ms)).is_hasty:
                    return
                capacity = search.repeat(row.capacity)
        except OutOfTime:
            return
        except RowFailure as failure:
            self._add_failed(self._planned(source, setting), failure)
            return
        self._file.add_row(replace(row, capacity=capacity, trials=row.trials + search.trials))

    def _rate_search(self, pool: Pool, row: Row, times_ms: dict[int, list[float]]) -> RateSearch:
        setting, hasty = rows.setting_of(row), not self._first.options.thorough
        show = functools.partial(self._first.progress.show, row=row)
        return RateSearch(pool, setting, self.goal, Simulation(setting, times_ms), show, hasty)

    def measure_on(self, pool: Pool, row: Row, is_leader: bool = False) -> Row:
        """Completes a row. A leader also gets a curve, or else a p99 for one request at a time."""
        setting, alone = rows.setting_of(row), replace(pool, workers=pool.workers[:1])
        times_ms = load.profile(pool, setting, self.goal.trial_s)
        unloaded_ms = None
        needs_p99 = is_leader or statistics.median(times_ms[1]) < self.goal.max_p99_ms
        if needs_p99 and not Simulation(setting, times_ms).capacity(self.goal.max_p99_ms):
            # A short sample has no reliable tail, so a longer one decides.
            times_ms[1] = unloaded_ms = load.service_times_ms(alone, 1, 0, MIN_REQUESTS)
        row = replace(row, ran={**row.ran, **pool.facts}, memory_mb=pool.memory())
        search = self._rate_search(pool, row, times_ms)
        capacity = search.find(is_leader)
        if capacity is None:
            count = MIN_REQUESTS if needs_p99 else load.MIN_TIMED_BATCHES
            row = rows.without_capacity(
                row, unloaded_ms or load.service_times_ms(alone, 1, 0, count)
            )
        else:
            row = rows.with_capacity(row, capacity)
        with contextlib.suppress(OutOfTime):
            if pool.is_alive:
                row = replace(row, memory_mb=pool.memory())
        return replace(row, trials=search.trials)

    def _planned(self, source: Row, setting: Setting) -> Row:
        row = rows.planned(source, setting, self.goal, self._first.request_id)
        return replace(row, baseline_id=self._baseline_id)

    def _own_rows(self) -> list[Row]:
        return [row for row in self._file.rows.values() if row.baseline_id == self._baseline_id]

    def _is_complete(self) -> bool:
        """Tells whether a resumed file has the whole search, which ends with the baseline."""
        own = self._own_rows()
        return any(row.is_baseline for row in own) and all(row.status in FINISHED for row in own)

    def _finished(self, row: Row) -> bool:
        return row.id in self._file.rows and self._file.rows[row.id].status in FINISHED

    def _add_failed(self, row: Row, failure: RowFailure) -> Row:
        row = failed_row(row, failure)
        self._file.add_row(replace(row, quality=None))
        return row
