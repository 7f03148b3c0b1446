"""Times a baseline and its variants in the same rounds, and gives each row its figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from photofinish.measure import rounds
from photofinish.measure.calls import runner_in
from photofinish.measure.jobs import Job, Timed
from photofinish.measure.options import MIN_ROUNDS, MIN_ROUNDS_IN_BUDGET, MeasureOptions
from photofinish.results import ranking, stats
from photofinish.results.intervals import has_width
from photofinish.results.schema import Limits, Row, Speedup

# A row whose warm-up calls took this many times the fastest row's is no contender.
CONTENDER_RATIO = 1.5
SHORT_TURN_MS, SHORT_AFTER_SWITCH_MS, SHORT_LONG_CALL_MS = 10.0, 10.0, 100.0
# These still give a quick row the 500 calls that a p99 takes.
MAX_QUICK_ROUNDS, MAX_QUICK_CALLS = 12, 50
MAX_FURTHER_LOOKS = 4
# A p99 and a p95 take this many calls. Where requests differ in size, rounds may take this many
# times their usual time to reach one.
TAIL_CALLS, TAIL_BUDGET_FACTOR = (500, 100), 20
# Under a time budget, rounds are expected to take this many times as long as their calls did. The
# fixed cost is that of ending a worker that was cut short, and of the yardstick.
TIME_MARGIN, FIXED_COST_S = 1.3, 1.0


@dataclass(frozen=True)
class LoadedRow:
    """A row that is scored and judged, and whose worker is warm and waits to be timed."""

    job: Job
    row: Row
    runner: rounds.Runner
    has_extra_figures: bool


@dataclass(frozen=True)
class TimedRow:
    """A row with its samples. The row has no latency or speed-up yet."""

    loaded: LoadedRow
    timed: Timed

    @property
    def per_batch_ms(self) -> list[list[float]]:
        return self.loaded.row.per_batch(self.timed.calls_ms)

    @property
    def median_ms(self) -> float:
        return float(np.median(np.concatenate(self.per_batch_ms)))


def needed_s(loaded: Sequence[LoadedRow], options: MeasureOptions) -> float:
    """Returns the least time in which these rows can be timed, with any counts that are fixed."""
    count = rounds.even(_required_rounds(options))
    if options.iterations:
        count = min(options.iterations, max(count, rounds.MAX_ROUNDS))
    rounds_ms = 0.0
    for runner in (each.runner for each in loaded):
        calls = options.iterations or count * runner.calls
        rounds_ms += (calls + count * runner.dropped) * runner.call_ms
    return TIME_MARGIN * rounds_ms / 1e3 + FIXED_COST_S if loaded else 0


def _required_rounds(options: MeasureOptions) -> int:
    return max(options.min_rounds or 0, MIN_ROUNDS_IN_BUDGET)


def time_together(
    loaded: Sequence[LoadedRow],
    yardstick: rounds.Runner | None,
    options: MeasureOptions,
    limits: Limits,
) -> list[TimedRow]:
    """Times the rows in turns. If one of them fails, its worker has ended and this raises."""
    runners = _runners(loaded, options, limits)
    for runner in runners:
        # A worker may still hold the notes of rounds that another's failure cut short.
        _take_notes(runner)
    for_tails = 0 if loaded[0].job.times_every_request else _rounds_for_tails(runners, options)
    samples = rounds.take_turns(
        runners,
        max(options.min_rounds or MIN_ROUNDS, for_tails),
        options.row_budget_ms * len(runners),
        yardstick,
        options.iterations,
        rounds.MAX_ROUNDS if options.thorough else MAX_QUICK_ROUNDS,
        same_core=True,
        deadline=options.deadline,
        required_rounds=_required_rounds(options),
    )
    yardstick_ms = [stats.digits(ms, 4) for ms in stats.medians(samples[-1])] if yardstick else []
    found = []
    for each, own in zip(loaded, samples, strict=False):
        gaps_ms, waited_share = _take_notes(each.runner)
        row = replace(
            each.row,
            warmup_calls=options.warmup,
            waited_share=waited_share,
            yardstick_ms=yardstick_ms,
        )
        found.append(TimedRow(replace(each, row=row), Timed(own, gaps_ms)))
    return _with_faster_rows(found, options, limits)


def _rounds_for_tails(runners: Sequence[rounds.Runner], options: MeasureOptions) -> int:
    """Returns the rounds that give the highest tail percentile over requests that time allows."""
    if (requests := runners[0].requests) < min(TAIL_CALLS) or options.iterations:
        return 0
    budget_ms = TAIL_BUDGET_FACTOR * options.row_budget_ms * len(runners)
    affordable = budget_ms / sum(each.call_ms for each in runners)
    wanted = (max(requests, max(TAIL_CALLS)), *TAIL_CALLS)
    calls = next((each for each in wanted if each <= affordable), 0)
    return math.ceil(calls / rounds.with_equal_turns(runners)[0].calls)


def with_speed(own: TimedRow, together: Sequence[TimedRow], stored_baseline: Row | None) -> Row:
    """Returns the row with its latency and its speed-up.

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
    # Long requests take more than their share of the time, which a median would hide.
    varied = own.loaded.job.requests
    call_ms = np.concatenate(own.timed.calls_ms).mean() if varied else latency.median
    return replace(
        row,
        latency_ms=latency,
        throughput=stats.digits(row.samples * 1e3 / call_ms),
        speedup=speedup and stats.across_processes(speedup),
        mfu=stats.digits(row.work.flops / latency.median / 1e9 / tflops, 3)
        if row.work and tflops
        else None,
    )


def _with_faster_rows(
    together: Sequence[TimedRow], options: MeasureOptions, limits: Limits
) -> list[TimedRow]:
    """Records in each row which rows were clearly faster, so that it gets no final against them."""
    eligible = (each for each in together if not ranking.why_unsound(each.loaded.row, limits))
    contenders = sorted(eligible, key=lambda each: each.median_ms)

    def is_slower(own: TimedRow, other: TimedRow) -> bool:
        if own.median_ms <= ranking.CLOSE * other.median_ms:
            return False
        behind = stats.paired_speedup(own.per_batch_ms, other.per_batch_ms)
        if has_width(behind) and stats.across_processes(behind).low > 1:
            return True
        may_win = any(each is own for each in contenders[1:]) and other is contenders[0]
        return may_win and _loses_further_rounds(own, other, options)

    found = []
    for own in together:
        faster = [other.loaded.row.id for other in together if is_slower(own, other)]
        row = replace(own.loaded.row, slower_than=faster)
        found.append(replace(own, loaded=replace(own.loaded, row=row)))
    return found


def _loses_further_rounds(own: TimedRow, leader: TimedRow, options: MeasureOptions) -> bool:
    """Times a row that is well behind, though not beyond doubt, in more rounds with the leader.

    That is far cheaper than a final. These rounds change no figure, since the baseline is not in
    them. Their interval holds at every look, as that of a sequential final does.
    """
    if options.thorough or options.iterations or options.final_pairs == 0:
        return False
    pair = [own.loaded, leader.loaded]
    ratios = stats.round_ratios(own.per_batch_ms, leader.per_batch_ms)
    for _ in range(MAX_FURTHER_LOOKS):
        if options.left_s < rounds.DEADLINE_MARGIN * needed_s(pair, options):
            break
        samples = rounds.take_turns([each.runner for each in pair], 2, same_core=True)
        ratios += stats.round_ratios(
            *(each.row.per_batch(calls_ms) for each, calls_ms in zip(pair, samples, strict=True))
        )
        behind = stats.repeated_interval(ratios)
        if behind.value <= ranking.CLOSE or behind.low > 1 + stats.MIN_DIFFERENCE:
            return behind.value > ranking.CLOSE
    return False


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
            max_calls=MAX_QUICK_CALLS,
        )
        for each in loaded
    ]


def _take_notes(runner: rounds.Runner) -> tuple[list[list[list[float]]], float | None]:
    """Returns the gaps between marks that a worker has noted, and how long it waited for a core."""
    with runner.worker.awake():
        remote = runner_in(runner.worker)
        return remote.gaps(), remote.waited_share()
