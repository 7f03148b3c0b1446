"""Shows progress on stderr, between steps only, since a refresh thread would disturb the timing."""

import math
import time
from collections.abc import Collection, Sequence

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from photofinish.results.schema import Row

# A row's fixed costs and its calls before the rounds take as long as this many samples.
FIXED_COST_SAMPLES = 16


class Progress:
    """Shows a passing line on a terminal. Elsewhere it writes a line for each finished group."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._live: Live | None = None
        self._left: list[Row] = []
        self._done = 0
        self._paces: list[float] = []
        self._started = 0.0

    def note(self, message: str) -> None:
        self._console.print(message, emoji=False)

    def plan(self, rows: Sequence[Row]) -> None:
        self._left, self._done, self._paces = list(rows), 0, []

    def skip(self, ids: Collection[str]) -> None:
        self._left = [each for each in self._left if each.id not in ids]

    def start_group(self) -> None:
        self._started = time.monotonic()

    def finish_group(self, rows: Sequence[Row]) -> None:
        self.skip({row.id for row in rows})
        self._done += len(rows)
        if not (work := sum(_work(row) for row in rows if row.latency_ms)):
            return
        self._paces.append((time.monotonic() - self._started) / work)
        if not self._console.is_terminal:
            count, left = f"{self._done}/{self._done + len(self._left)}", self._time_left()
            self.note(f"{count:>5} rows: {_place(rows[0])}" + (left and f" ({left})"))

    def show(self, doing: str, row: Row | None = None) -> None:
        """Says on a terminal what is being done now, for the group of `row` if there is one."""
        if not self._console.is_terminal:
            return
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        bar = ProgressBar(max(self._done + len(self._left), 1), self._done, width=24)
        line = Table.grid(padding=(0, 2))
        line.add_row(
            bar, Text(f"{_place(row)}: {doing}" if row else doing), Text(self._time_left())
        )
        self._live.update(line, refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
        self._live = None

    def _time_left(self) -> str:
        """Estimates the time left from the last group's pace. Finals are not counted."""
        work = sum(_work(row) for row in self._left if row.status == "ok")
        if not self._paces or not work:
            return ""
        left_s = self._paces[-1] * work
        amount = f"{math.ceil(left_s / 60)} min" if left_s > 60 else f"{math.ceil(left_s)} s"
        return f"at most about {amount} left" if len(self._paces) == 1 else f"about {amount} left"


def _work(row: Row) -> float:
    """Returns a row's relative duration.

    Only slow calls make a row last longer at a larger batch, and a GPU has few of those.
    """
    return 1 + row.batch_size / FIXED_COST_SAMPLES / 8 if row.device == "cpu" else 1


def _place(row: Row) -> str:
    setting = f", {row.setting}" if row.setting else ""
    return f"{row.device}, {row.group_label}{setting}"
