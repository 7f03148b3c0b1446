"""Warnings about the machine's state while rows were timed, each with what to do."""

from collections.abc import Iterator, Sequence

from photofinish.report.ceilings import untrusted
from photofinish.report.sections import RowGroup
from photofinish.report.text import counted, figure, listed, span
from photofinish.results.schema import Row

MAX_DRIFT = 1.10
MAX_WAITED = 0.10
# A speed-up is noisy if the ends of its interval differ by more than this factor.
MAX_INTERVAL_RATIO = 1.3
# Any large product brings a GPU to its power cap, so that counts only with a clock this low.
LOW_CLOCK_SHARE = 0.6
SEVERE = {"thermal", "hardware thermal", "hardware slowdown", "power brake"}
MAX_NAMED = 4


def warnings(groups: Sequence[RowGroup], briefly: bool = False) -> Iterator[str]:
    """Yields each warning once. Brief ones count rows, and leave the ceilings to the report."""

    def named(rows: Sequence[Row]) -> str:
        return counted(len(rows), "row") if briefly else _named(rows)

    rows = [row for group in groups for row in group.rows if row.status == "ok"]
    if throttled := [row for row in rows if throttling(row)]:
        yield (
            f"The GPU was throttled for {named(throttled)}: {throttling(throttled[0])}. "
            "Let it cool, see what nvidia-smi -q -d PERFORMANCE says, and measure again."
        )
    if crowded := [row for row in rows if (row.waited_share or 0) > MAX_WAITED]:
        shares = span([row.waited_share or 0 for row in crowded], "{:.0%}".format)
        if briefly:
            yield f"The machine was busy, which slowed {named(crowded)}. Stop other programs."
        else:
            yield (
                f"The machine was busy: threads waited for a core {shares} of the time for "
                f"{named(crowded)}, so those times are too long. Stop other programs, or use "
                "fewer --threads, and measure again."
            )
    speedups = [(row, row.speedup) for row in rows if row.speedup and not row.kind.searched]
    if noisy := [row for row, each in speedups if each.high > MAX_INTERVAL_RATIO * each.low]:
        cure = "Raise --rounds." if briefly else "Raise --rounds, or use a quieter machine."
        yield f"The times were noisy, so the speed-up is rough for {named(noisy)}. {cure}"
    if once := [row for row in rows if row.latency_ms and len(row.latency_ms.rounds) == 1]:
        yield (
            f"Only one round was timed for {named(once)}, so there is no interval and no "
            "difference in speed is certain. Raise --iterations."
        )
    if not briefly and (sentence := untrusted(row for group in groups for row in group.rows)):
        yield sentence
    spans = list(filter(None, map(_drift, groups)))
    if spans and briefly:
        yield "The machine drifted. The speed-ups allow for that, and the times do not."
    elif spans:
        yield (
            f"The machine drifted: from row to row the baseline took {listed(spans)}. The "
            "speed-ups allow for that and these times do not; a quieter machine gives steadier "
            "ones."
        )


def throttling(row: Row) -> str | None:
    held = [each for each in row.settled_telemetry if each.throttle]
    if 2 * len(held) <= len(row.settled_telemetry):
        return None
    clock, top = row.typical("clock_mhz"), row.typical("top_clock_mhz")
    reasons = {reason for each in held for reason in each.throttle}
    if not (reasons & SEVERE or (clock and top and clock < LOW_CLOCK_SHARE * top)):
        return None
    at = f" to {clock:,.0f} of {top:,.0f} MHz" if clock and top else ""
    return f"the GPU's clock is held down{at} ({listed(sorted(reasons))})"


def _drift(group: RowGroup) -> str | None:
    """Describes the baseline's times if they varied too much for the group's times to compare."""
    times_ms = [r.speedup.baseline_ms for r in group.rows if r.speedup and r.speedup.baseline_ms]
    if group.baseline and group.baseline.latency_ms:
        times_ms.append(group.baseline.latency_ms.median)
    if not times_ms or max(times_ms) <= MAX_DRIFT * min(times_ms):
        return None
    return f"{figure(min(times_ms))} to {figure(max(times_ms))} ms at {group.rows[0].group_label}"


def _named(rows: Sequence[Row]) -> str:
    names = [f"{row.name} ({row.group_label})" for row in rows[:MAX_NAMED]]
    if len(rows) > MAX_NAMED:
        names.append(f"{len(rows) - MAX_NAMED} more")
    return listed(names)
