"""Run MLPerf LoadGen's Server scenario on the instances of a capacity row.

It must meet the limit at 90% of our capacity, and miss it at 130%. It needs `mlcommons-loadgen`.
"""

import contextlib
import functools
import math
import re
import socket
import threading
from typing import Any

import mlperf_loadgen as loadgen

from benchmarks.harness import finish
from benchmarks.searching import (
    DISTILBERT,
    file_parser,
    instead_of_searching,
    pool_of,
    winner_of,
)
from photofinish.report.text import figure
from photofinish.results.schema import Row
from photofinish.scenarios.capacity.load import Dispatcher
from photofinish.scenarios.capacity.pool import Pool
from photofinish.scenarios.capacity.rows import setting_of
from photofinish.scenarios.capacity.search import Search
from photofinish.storage import cache

LOADS, SECONDS = {0.9: True, 1.3: False}, 30


class SystemUnderTest:
    """Queues LoadGen's queries for our batcher, which runs in a thread of its own."""

    def __init__(self, pool: Pool, row: Row) -> None:
        self._ids, self._arrivals_s, self._requests = [], [], []
        self._dispatcher = Dispatcher(pool, setting_of(row), self._arrivals_s, self._requests)
        self._bell, self._ear = socket.socketpair()
        self._ear.setblocking(False)
        self.is_open = True

    def issue(self, samples: list[Any]) -> None:
        for sample in samples:
            self._ids.append(sample.id)
            self._requests.append(sample.index)
            self._arrivals_s.append(self._dispatcher.now_s)
        self._bell.send(b"!")

    def serve(self) -> None:
        while self.is_open:
            with contextlib.suppress(BlockingIOError):
                self._ear.recv(4096)
            self._dispatcher.send_due_batches()
            for batch, _ in self._dispatcher.wait([self._ear]):
                ids = self._ids[batch.first : batch.stop]
                loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(e, 0, 0) for e in ids])


def summary_at(rate: float, pool: Pool, row: Row) -> str:
    settings, logs = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps, settings.server_target_latency_percentile = rate, 0.99
    settings.server_target_latency_ns = math.floor(row.params["max_p99_ms"] * 1e6)
    settings.min_duration_ms, settings.min_query_count = SECONDS * 1000, 1000
    system = SystemUnderTest(pool, row)
    under_test = loadgen.ConstructSUT(system.issue, lambda: None)
    samples = loadgen.ConstructQSL(pool.requests, pool.requests, lambda _: None, lambda _: None)
    (thread := threading.Thread(target=system.serve)).start()
    with cache.scratch() as folder:
        logs.log_output.outdir, logs.enable_trace = str(folder), False
        loadgen.StartTestWithLogSettings(under_test, samples, settings, logs)
        system.is_open = False
        thread.join()
        loadgen.DestroyQSL(samples)
        loadgen.DestroySUT(under_test)
        return (folder / "mlperf_log_summary.txt").read_text()


def compare(row: Row, search: Search) -> None:
    lines = []
    with pool_of(search, row) as pool:
        # The machine drifts, so our capacity is measured again just before LoadGen's turn.
        rate = search.measure_on(pool, row).requests_per_s
        for load, should_meet in LOADS.items():
            summary = summary_at(load * rate, pool, row)
            p99_ms = int(re.search(r"99\.00 percentile latency \(ns\) *: (\d+)", summary)[1]) / 1e6
            verdict = re.search(r"Result is : (\w+)", summary)[1]
            meets = p99_ms <= row.params["max_p99_ms"]
            name = f"{load:.0%} of {figure(rate)} requests/s"
            lines.append([name, figure(p99_ms), verdict, meets == should_meet])
    finish(["load", f"p99 (limit {row.params['max_p99_ms']:g} ms)", "LoadGen's result"], lines)


if __name__ == "__main__":
    args = file_parser(__doc__).parse_args()
    winner = winner_of(args.results)
    options = {"data": args.reviews, "max_p99_ms": winner.params["max_p99_ms"], "device": "cpu"}
    instead_of_searching(DISTILBERT, functools.partial(compare, winner), args.results, **options)
