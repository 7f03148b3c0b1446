"""Chooses the rows and the numbers of instances that are worth trying under load."""

import math
from collections.abc import Sequence
from dataclasses import replace

from photofinish.request import Request
from photofinish.results import ranking
from photofinish.results.schema import Limits, Row
from photofinish.scenarios.capacity.settings import Goal, Setting

# PyTorch has deprecated this runtime, so a new server gets it only if it is asked for.
DEPRECATED = "torchscript"
# Larger batches or more instances are tried only while the last step gained this much.
MIN_GAIN = 1.05
# Instances that compete for memory gain more from a batch than one process does. A batch size is
# therefore tried under load even if it has only this share of the smaller size's throughput.
MIN_KEPT = 0.75
# On a CPU, a variant that is this many times slower than the best stays behind at larger batches.
MAX_LAG_ON_CPU = 1.5
# At most this many rows are tried under load. Each must promise this share of the best row's rate.
MAX_ROWS, MIN_PROMISE = 4, 1 / 2
INSTANCES_ON_GPU = (1, 2, 4, 8)
# The batcher's waits that are simulated, as shares of the latency limit.
WAIT_SHARES = (0, 1 / 16, 1 / 8, 1 / 4)


def is_worth_measuring(
    planned: Row, measured: Sequence[Row], request: Request, limits: Limits
) -> bool:
    """Tells whether a variant could gain from this batch size, going by the smaller ones."""
    if not request.backends and planned.backend.startswith(DEPRECATED):
        return False
    smaller = _smaller(planned, measured)
    if not smaller:
        return True
    last = [row for row in smaller if row.batch_size == smaller[-1].batch_size]
    sound = [row for row in last if not ranking.why_unsound(row, limits)]
    own = next((row for row in sound if row.name == planned.name), None)
    if not own or _median_ms(own) > Goal.of(request).max_p99_ms or _gain(own, smaller) < MIN_GAIN:
        return False
    lag = max(map(_throughput, sound)) / _throughput(own)
    return planned.device != "cpu" or lag <= MAX_LAG_ON_CPU


def sound_rows(rows: Sequence[Row], limits: Limits) -> list[Row]:
    """Lists the rows that can win at their own batch size and at every smaller one."""
    return [
        row
        for row in rows
        if row.latency_ms
        and not any(
            ranking.why_unsound(each, limits)
            for each in (row, *_smaller(row, rows))
            if each.name == row.name
        )
    ]


def shortlist(sound: Sequence[Row], goal: Goal) -> list[Row]:
    """Keeps the most promising rows. If none is within the limit, it keeps the quickest two."""

    def promise(row: Row) -> float:
        # The nearer a batch's own time is to the limit, the less room there is for a queue.
        return _throughput(row) * (1 - _median_ms(row) / goal.max_p99_ms)

    ranked = sorted(
        (row for row in sound if _gain(row, sound) >= MIN_KEPT), key=promise, reverse=True
    )
    if not ranked or promise(ranked[0]) <= 0:
        return sorted(sound, key=_median_ms)[:2]
    return [row for row in ranked if promise(row) >= MIN_PROMISE * promise(ranked[0])][:MAX_ROWS]


def settings_for(row: Row, goal: Goal, cores: int) -> list[Setting]:
    """Lists ways to share the cores or the GPU among instances, from the fewest instances up."""
    if row.device != "cpu":
        counts = [count for count in INSTANCES_ON_GPU if count <= cores]
    elif goal.threads:
        counts = [max(cores // goal.threads, 1)]
    else:
        counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    return [setting_for(row, count, goal, cores) for count in goal.instances or counts]


def setting_for(row: Row, instances: int, goal: Goal, cores: int) -> Setting:
    threads = goal.threads or (max(cores // instances, 1) if row.device == "cpu" else 1)
    return Setting(instances=instances, threads=threads, batch_size=row.batch_size)


def with_waits(setting: Setting, goal: Goal) -> list[Setting]:
    shares = WAIT_SHARES if setting.batch_size > 1 else WAIT_SHARES[:1]
    waits_ms = (float(f"{share * goal.max_p99_ms:.2g}") for share in shares)
    return [replace(setting, max_wait_ms=wait_ms) for wait_ms in waits_ms]


def _smaller(row: Row, rows: Sequence[Row]) -> list[Row]:
    """Lists the timed rows of the same device at smaller batch sizes, from the smallest up."""
    timed = (each for each in rows if each.latency_ms and each.device == row.device)
    return sorted((e for e in timed if e.batch_size < row.batch_size), key=lambda e: e.batch_size)


def _gain(row: Row, rows: Sequence[Row]) -> float:
    """Divides a row's throughput by that of its variant at the next smaller size, if any."""
    own = [each for each in _smaller(row, rows) if each.name == row.name]
    return _throughput(row) / _throughput(own[-1]) if own else math.inf


def _median_ms(row: Row) -> float:
    return row.latency_ms.median if row.latency_ms else math.inf


def _throughput(row: Row) -> float:
    return row.throughput or 0
