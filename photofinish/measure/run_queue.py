"""Measures how long a worker's threads wait for a core, which shows that the machine is busy."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


class RunQueueMeter:
    """Adds up Linux's scheduler counters over the timed calls.

    Waking a worker for its turn makes it wait even on an idle machine, so that is left out.
    """

    def __init__(self) -> None:
        self._ran_ns = self._waited_ns = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        before = _counters_ns()
        yield
        # The counters of a thread vanish when it ends.
        for thread, (ran, waited) in _counters_ns().items():
            ran_before, waited_before = before.get(thread, (0, 0))
            self._ran_ns += ran - ran_before
            self._waited_ns += waited - waited_before

    def take(self) -> float | None:
        """Returns the share of their time that the threads have waited, and starts anew."""
        ran, waited = self._ran_ns, self._waited_ns
        self._ran_ns = self._waited_ns = 0
        return round(waited / (ran + waited), 3) if ran > 0 else None


def _counters_ns() -> dict[Path, tuple[int, int]]:
    found = {}
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            ran, waited, _ = map(int, (thread / "schedstat").read_bytes().split())
            found[thread] = ran, waited
    return found
