"""Sends open-loop traffic to a pool, and times each request from its planned arrival.

The arrivals are planned in advance, so any delay of the load generator counts as latency. The
generator wakes once for each batch, not for each request, which keeps its CPU use low.
"""

import bisect
import math
import select
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from photofinish.processes.worker import GLANCE_S, Worker
from photofinish.scenarios.capacity.pool import Pool
from photofinish.scenarios.capacity.settings import Setting

# A trial ends once this share of its requests is past the limit, which also bounds the queue.
MAX_LATE_SHARE = 0.05
# A queue that never empties is growing if its last request waits for this share of the trial.
MAX_BACKLOG_SHARE = 0.02
# Service times are taken for about this share of a trial's length.
PROFILE_SHARE = 1 / 6
MIN_TIMED_BATCHES, MAX_TIMED_BATCHES = 8, 5000


def poisson_arrivals(count: int, seed: int) -> np.ndarray:
    """Returns arrival times at one request a second. Dividing them gives any other rate."""
    return np.random.default_rng(seed).exponential(size=count).cumsum()


def shuffled_requests(count: int, available: int, seed: int = 0) -> list[int]:
    """Returns the indices of `count` requests in a random order, each about equally often."""
    rng = np.random.default_rng(seed)
    return rng.permutation(np.resize(rng.permutation(available), count)).tolist()


@dataclass(frozen=True)
class Batch:
    """The requests from `first` up to `stop`. `lag_s` is how late the generator sent them."""

    first: int
    stop: int
    sent_s: float
    lag_s: float


class Dispatcher:
    """Queues requests as their times come, and hands them to idle instances in batches.

    Times are in seconds from its start. `arrivals_s` must be in ascending order.
    """

    def __init__(
        self, pool: Pool, setting: Setting, arrivals_s: Sequence[float], requests: Sequence[int]
    ) -> None:
        self._arrivals_s, self._requests, self._setting = arrivals_s, requests, setting
        self._idle = [(worker, 0.0) for worker in pool.workers]
        self._busy: dict[Worker, Batch] = {}
        self.sent, self.waited_s = 0, 0.0
        self._start = time.perf_counter()

    @property
    def now_s(self) -> float:
        return time.perf_counter() - self._start

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def send_due_batches(self) -> None:
        while self._idle and (due_s := self._next_due_s()) <= (now_s := self.now_s):
            # The instance that worked last has the warmest caches.
            worker, idle_since_s = self._idle.pop()
            arrived = bisect.bisect_right(self._arrivals_s, now_s, self.sent)
            stop = min(self.sent + self._setting.batch_size, arrived)
            worker.post("answer", self._requests[self.sent : stop])
            self._busy[worker] = Batch(self.sent, stop, now_s, now_s - max(due_s, idle_since_s))
            self.sent = stop

    def wait(self, wake_on: Sequence[Any] = ()) -> list[tuple[Batch, float]]:
        """Waits until a batch is due or answered. Returns the answered ones, with their times."""
        before_s = self.now_s
        due_in_s = max(self._next_due_s() - before_s, 0) if self._idle else math.inf
        channels = [*(worker.channel for worker in self._busy), *wake_on]
        # Unlike `poll`, this wakes up within a fraction of a millisecond.
        ready, _, _ = select.select(channels, [], [], min(due_in_s, GLANCE_S))
        self.waited_s += self.now_s - before_s
        answered = []
        for worker in [e for e in self._busy if e.channel in ready or e.seconds_left() == 0]:
            worker.result()
            answered.append((self._busy.pop(worker), now_s := self.now_s))
            self._idle.append((worker, now_s))
        return answered

    def drain(self) -> list[tuple[Batch, float]]:
        """Waits for the batches that were sent, and sends no more."""
        self._arrivals_s, answered = (), []
        while self._busy:
            answered += self.wait()
        return answered

    def _next_due_s(self) -> float:
        arrivals_s, last = self._arrivals_s, self.sent + self._setting.batch_size - 1
        if self.sent >= len(arrivals_s):
            return math.inf
        full_s = arrivals_s[last] if last < len(arrivals_s) else math.inf
        return min(arrivals_s[self.sent] + self._setting.max_wait_ms / 1e3, full_s)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What a trial showed, for the requests that arrived.

    It was `overloaded` if it ended early, or if its queue grew throughout its second half. A
    request that was still queued at the end has the time that it had waited as its latency.
    `busy_share` is the share of the time in which the generator worked.
    """

    latencies_ms: np.ndarray
    waits_ms: np.ndarray
    lags_ms: np.ndarray
    busy_share: float
    overloaded: bool


def run_trial(
    pool: Pool,
    setting: Setting,
    arrivals_s: np.ndarray,
    limit_ms: float = math.inf,
    max_late_share: float = MAX_LATE_SHARE,
) -> Outcome:
    times_s, count, limit_s = arrivals_s.tolist(), len(arrivals_s), limit_ms / 1e3
    dispatcher = Dispatcher(pool, setting, times_s, shuffled_requests(count, pool.requests))
    answered: list[tuple[Batch, float]] = []
    late, overloaded = 0, False
    while (dispatcher.sent < count or dispatcher.is_busy) and not overloaded:
        dispatcher.send_due_batches()
        for batch, at_s in (found := dispatcher.wait()):
            late += bisect.bisect(times_s, at_s - limit_s, batch.first, batch.stop) - batch.first
        answered += found
        overdue = bisect.bisect(times_s, dispatcher.now_s - limit_s, dispatcher.sent)
        overloaded = late + overdue - dispatcher.sent > max_late_share * count
    answered += dispatcher.drain()
    end_s = dispatcher.now_s
    arrivals_s = arrivals_s[: bisect.bisect(times_s, end_s)]
    sent_s, answered_s = np.full((2, len(arrivals_s)), end_s)
    for batch, at_s in answered:
        sent_s[batch.first : batch.stop], answered_s[batch.first : batch.stop] = batch.sent_s, at_s
    later = (batch for batch, _ in answered if count / 2 <= batch.stop < count)
    keeps_up = any(times_s[batch.stop] > batch.sent_s for batch in later)
    keeps_up = keeps_up or sent_s[-1] - arrivals_s[-1] < MAX_BACKLOG_SHARE * arrivals_s[-1]
    return Outcome(
        latencies_ms=(answered_s - arrivals_s) * 1e3,
        waits_ms=(sent_s - arrivals_s) * 1e3,
        lags_ms=np.array([batch.lag_s for batch, _ in answered]) * 1e3,
        busy_share=1 - dispatcher.waited_s / end_s,
        overloaded=overloaded or not keeps_up,
    )


def service_times_ms(
    pool: Pool, batch_size: int, seconds: float, min_batches: int = MIN_TIMED_BATCHES
) -> list[float]:
    """Times full batches from sending to answer, with every instance busy and no queue counted."""
    count = MAX_TIMED_BATCHES * batch_size
    requests = shuffled_requests(count, pool.requests, seed=batch_size)
    dispatcher = Dispatcher(pool, Setting(batch_size=batch_size), [0.0] * count, requests)
    answered: list[tuple[Batch, float]] = []
    while dispatcher.sent < count and (dispatcher.now_s < seconds or len(answered) < min_batches):
        dispatcher.send_due_batches()
        answered += dispatcher.wait()
    return [(at_s - batch.sent_s) * 1e3 for batch, at_s in answered + dispatcher.drain()]


def profile(pool: Pool, setting: Setting, trial_s: float) -> dict[int, list[float]]:
    """Warms the instances up, and times single requests, full batches and a size between."""
    sizes = sorted({1, round(setting.batch_size**0.5), setting.batch_size}, reverse=True)
    seconds = PROFILE_SHARE * trial_s / len(sizes) ** 0.5
    for size in sizes:
        service_times_ms(pool, size, seconds / 2)
    return {size: service_times_ms(pool, size, seconds) for size in sizes}
