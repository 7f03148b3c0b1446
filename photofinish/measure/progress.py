"""Shows progress on stderr, between rows only, since a refresh thread would disturb the timing."""

import math
import time
from collections.abc import Sequence

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from photofinish.report.text import figure
from photofinish.results.schema import Row

# A row's fixed costs and its calls before the rounds take as long as this many samples.
FIXED_COST_SAMPLES = 16


class Progress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._live: Live | None = None
        self._left: list[Row] = []
        self._done: list[tuple[Row, float]] = []
        self._started = 0.0

    def note(self, message: str) -> None:
        self._console.print(message, emoji=False)

    def plan(self, rows: Sequence[Row]) -> None:
        self._left, self._done = list(rows), []

    def start(self, row: Row) -> None:
        self._started = time.monotonic()
        self._show(_name(row))

    def start_final(self, first: Row, second: Row) -> None:
        self.note(f"      final: {_name(first)} against {second.name}")
        self._show("final")

    def finish(self, row: Row) -> None:
        self._left = [each for each in self._left if each.id != row.id]
        self._done.append((row, time.monotonic() - self._started))
        parts = [f"{figure(row.latency_ms.median)} ms"] if row.latency_ms else []
        parts += [f"{row.speedup.value:.2f}×"] if row.speedup and not row.is_baseline else []
        parts += [f"{row.status}: {row.reason}"] if row.status != "ok" else []
        count = f"{len(self._done)}/{len(self._done) + len(self._left)}"
        left = "" if self._console.is_terminal else self._time_left()
        self.note(f"{count:>5} {_name(row)}: {', '.join(parts)}" + (left and f" ({left})"))

    def close(self) -> None:
        if self._live:
            self._live.stop()
        self._live = None

    def _show(self, doing: str) -> None:
        if not self._console.is_terminal:
            return
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        bar = ProgressBar(len(self._done) + len(self._left), len(self._done), width=24)
        line = Table.grid(padding=(0, 2))
        line.add_row(bar, Text(doing), Text(self._time_left()))
        self._live.update(line, refresh=True)

    def _time_left(self) -> str:
        """Estimates the time left from the median pace so far. Finals are not counted."""
        paces = sorted(took_s / _work(row) for row, took_s in self._done if row.latency_ms)
        work = sum(_work(row) for row in self._left if row.status == "ok")
        if not paces or not work:
            return ""
        left_s = paces[len(paces) // 2] * work
        amount = f"{math.ceil(left_s / 60)} min" if left_s > 60 else f"{math.ceil(left_s)} s"
        return f"about {amount} left for {self._left[0].model}"


def _work(row: Row) -> float:
    """Returns a row's relative duration.

    Only slow calls make a row last longer at a larger batch, and a GPU has few of those.
    """
    return 1 + row.batch_size / FIXED_COST_SAMPLES / 2 if row.device == "cpu" else 1


def _name(row: Row) -> str:
    setting = f", {row.setting}" if row.setting else ""
    return f"{row.model} {row.name} on {row.device}, {row.group_label}{setting}"
