"""Times a baseline and its variants in the same rounds, and gives each row its figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from photofinish.measure import rounds
from photofinish.measure.calls import runner_in
from photofinish.measure.jobs import Job, Timed
from photofinish.measure.options import MIN_ROUNDS, MIN_ROUNDS_IN_BUDGET, MeasureOptions
from photofinish.results import ranking, stats
from photofinish.results.schema import Limits, Row, Speedup

# A row whose warm-up calls took this many times the fastest row's is no contender.
CONTENDER_RATIO = 1.5
SHORT_TURN_MS, SHORT_AFTER_SWITCH_MS, SHORT_LONG_CALL_MS = 20.0, 10.0, 100.0
MAX_QUICK_ROUNDS = 12
# Under a time budget, rounds are expected to take this many times as long as their calls did.
TIME_MARGIN = 1.3


@dataclass(frozen=True)
class LoadedRow:
    """A row that is scored and judged, and whose worker is warm and waits to be timed."""

    job: Job
    row: Row
    runner: rounds.Runner


@dataclass(frozen=True)
class TimedRow:
    """A row with its samples. The row has no figures of speed yet."""

    loaded: LoadedRow
    timed: Timed

    @property
    def per_batch_ms(self) -> list[list[float]]:
        return self.loaded.row.per_batch(self.timed.calls_ms)


def needed_s(loaded: Sequence[LoadedRow], options: MeasureOptions) -> float:
    """Returns the least time in which these rows can be timed, with any counts that are fixed."""
    count = rounds.even(options.min_rounds or MIN_ROUNDS_IN_BUDGET)
    calls_ms = sum(each.runner.call_ms for each in loaded) * (options.iterations or 0)
    rounds_ms = count * sum(each.runner.turn_with_switch_ms for each in loaded)
    return TIME_MARGIN * (calls_ms + rounds_ms) / 1e3


def time_together(
    loaded: Sequence[LoadedRow],
    yardstick: rounds.Runner | None,
    options: MeasureOptions,
    limits: Limits,
) -> list[TimedRow]:
    """Times the rows in turns. If one of them fails, its worker has ended and this raises."""
    runners = _runners(loaded, options, limits)
    for runner in runners:
        # A worker may still hold the gaps of rounds that another's failure cut short.
        _take_gaps(runner)
    before_ns = [runner.worker.scheduled_ns() for runner in runners]
    samples = rounds.take_turns(
        runners,
        options.min_rounds or MIN_ROUNDS,
        options.row_budget_ms * len(runners),
        yardstick,
        options.iterations,
        rounds.MAX_ROUNDS if options.thorough else MAX_QUICK_ROUNDS,
        same_core=True,
        deadline=options.deadline,
        required_rounds=options.min_rounds or MIN_ROUNDS_IN_BUDGET,
    )
    yardstick_ms = [stats.digits(ms, 4) for ms in stats.medians(samples[-1])] if yardstick else []
    found = []
    for each, own, before in zip(loaded, samples, before_ns, strict=False):
        row = replace(
            each.row,
            warmup_calls=options.warmup,
            waited_share=_waited_share(before, each.runner.worker.scheduled_ns()),
            yardstick_ms=yardstick_ms,
        )
        found.append(TimedRow(replace(each, row=row), Timed(own, _take_gaps(each.runner))))
    return found


def with_speed(own: TimedRow, together: Sequence[TimedRow], stored_baseline: Row | None) -> Row:
    """Returns the row with its latency, its speed-up, and the rows that were clearly faster.

    If the baseline took no part in the rounds, the speed-up comes from its stored row.
    """
    row, latency = own.loaded.row, stats.latency(own.timed.calls_ms)
    baseline = next((each for each in together if each.loaded.row.is_baseline), None)
    speedup = None
    if row.is_baseline:
        speedup = Speedup(value=1, low=1, high=1)
    elif baseline:
        speedup = stats.paired_speedup(baseline.timed.calls_ms, own.per_batch_ms)
    elif stored_baseline and stored_baseline.status == "ok" and stored_baseline.latency_ms:
        speedup = stats.unpaired_speedup(stored_baseline.latency_ms.rounds, own.per_batch_ms)
    tflops = row.work and row.work.tflops
    return replace(
        row,
        latency_ms=latency,
        throughput=stats.digits(row.samples * 1e3 / latency.median),
        speedup=speedup and stats.across_processes(speedup),
        slower_than=[each.loaded.row.id for each in together if _is_clearly_slower(own, each)],
        mfu=stats.digits(row.work.flops / latency.median / 1e9 / tflops, 3)
        if row.work and tflops
        else None,
    )


def _is_clearly_slower(own: TimedRow, other: TimedRow) -> bool:
    """Compares two rows round by round, which a noisy baseline cannot disturb."""
    behind = stats.across_processes(stats.paired_speedup(own.per_batch_ms, other.per_batch_ms))
    return behind.value > ranking.CLOSE and 1 < behind.low < behind.high


def _runners(
    loaded: Sequence[LoadedRow], options: MeasureOptions, limits: Limits
) -> list[rounds.Runner]:
    """Gives long turns, and so the samples for a tail percentile, to the rows that may win."""
    if options.thorough:
        return [each.runner for each in loaded]
    eligible = (each for each in loaded if not ranking.why_unsound(each.row, limits))
    best_ms = min((each.runner.call_ms / each.row.processes for each in eligible), default=math.inf)
    return [
        replace(
            each.runner,
            turn_ms=rounds.TURN_MS
            if each.runner.call_ms / each.row.processes <= CONTENDER_RATIO * best_ms
            and each.row.status == "ok"
            else SHORT_TURN_MS,
            after_switch_ms=SHORT_AFTER_SWITCH_MS,
            long_call_ms=SHORT_LONG_CALL_MS,
        )
        for each in loaded
    ]


def _waited_share(before_ns: tuple[int, int], after_ns: tuple[int, int]) -> float | None:
    """Returns the share of its time that a worker waited for a core.

    The share is unknown if a thread has ended meanwhile, since its counters vanish with it.
    """
    ran, waited = (after - before for before, after in zip(before_ns, after_ns, strict=True))
    return round(waited / (ran + waited), 3) if ran > 0 and waited >= 0 else None


def _take_gaps(runner: rounds.Runner) -> list[list[list[float]]]:
    with runner.worker.awake():
        return runner_in(runner.worker).gaps()
