"""Finds a row's bottleneck, and the figures that show it."""

from collections.abc import Iterable, Iterator

from photofinish.report.ceilings import WHY_UNTRUSTED
from photofinish.report.disturbances import throttling
from photofinish.report.text import figure
from photofinish.results.schema import Bound, Diagnosis, Row

# These thresholds are shares of a step's time.
INPUT_SHARE, OPTIMIZER_SHARE, MIN_BUSY, MIN_WORK = 0.2, 1 / 3, 0.8, 0.25
COMMUNICATION_SHARE = 0.25
# An operator with less work than this costs more to launch than to run.
TINY_OPERATOR_MS = 0.005
UNTRUSTED = f"a time longer than the step cannot be trusted, since {WHY_UNTRUSTED}"
LARGER = "use a larger batch"
HELPED_BY_A_LARGER_BATCH = ("launch", "optimizer")


def diagnose(row: Row) -> Diagnosis | None:
    """Returns the first cause that applies, or None if the row lacks the figures to tell."""
    if row.status == "oom":
        return Diagnosis(bound="capacity", evidence=[str(row.reason)])
    if row.status != "ok" or row.latency_ms is None:
        return None
    found = (Diagnosis(bound=b, evidence=e) for b, e in _causes(row, row.latency_ms.median))
    return next(found, None)


def best_larger(row: Row, rows: Iterable[Row]) -> Row | None:
    """Returns the row with the most throughput among the same variant's larger batches."""
    alike = (
        each
        for each in rows
        if (each.scenario, each.model, each.device, each.name, each.status)
        == (row.scenario, row.model, row.device, row.name, "ok")
        and each.batch_size > row.batch_size
    )
    return max(alike, key=lambda each: each.throughput or 0, default=None)


def _causes(row: Row, step_ms: float) -> Iterator[tuple[Bound, list[str]]]:
    def part(time_ms: float) -> str:
        return f"{figure(time_ms)} ms of the step's {figure(step_ms)} ({time_ms / step_ms:.0%})"

    phases, work, busy = row.phases_ms or {}, row.work, row.typical("utilization")
    use = [] if busy is None else [f"the GPU is busy {busy:.0%} of the time"]
    if throttled := throttling(row):
        yield "throttled", [throttled, *use]
    waiting_ms = phases.get("data", 0) + phases.get("transfer", 0)
    if waiting_ms >= INPUT_SHARE * step_ms:
        yield "input", [f"waiting for the batch and copying it take {part(waiting_ms)}", *use]
    if (
        row.scaling
        and (share := row.scaling.exposed_share).low
        and share.value >= COMMUNICATION_SHARE
    ):
        exposed = part(row.scaling.exposed_ms)
        yield "communication", [f"communication that no work hides takes {exposed}"]
    min_ms = work.compute_ms + work.memory_ms if work else 0
    tiny = work and min_ms < min(MIN_WORK * step_ms, TINY_OPERATOR_MS * work.operators)
    if (optimizer_ms := phases.get("optimizer", 0)) >= OPTIMIZER_SHARE * step_ms and not tiny:
        yield "optimizer", [f"the optimizer takes {part(optimizer_ms)}", *use]
    idle = busy is not None and busy < MIN_BUSY
    if work is None:
        if idle:
            yield "launch", use
        return
    if idle or tiny:
        evidence = [f"its {work.operators:,} operators have work for {part(min_ms)}"]
        if min_ms > step_ms:
            evidence.append(UNTRUSTED)
        yield "launch", [*evidence, *use]
    shares = [
        f"at the ceilings, operators bound by arithmetic need {part(work.compute_ms)}",
        f"those bound by memory traffic need {figure(work.memory_ms)} ms",
    ]
    if max(work.compute_ms, work.memory_ms) > step_ms:
        shares.append(UNTRUSTED)
    if min_ms < MIN_WORK * step_ms:
        shares.append("the rest of the step goes to kernels that run far below both ceilings")
    # A cache or a compiler saves traffic, but never arithmetic.
    computes = work.compute_ms >= min(work.memory_ms, step_ms / 2)
    yield "compute" if computes else "bandwidth", [*shares, *use]
