"""Reports what limits the measured steps: the roofline, the GPU's state and the diagnosis."""

from collections import defaultdict
from collections.abc import Iterator

from photofinish.report import estimates
from photofinish.report.sections import Section
from photofinish.report.text import Table, figure, filled, listed, percent, ratio, span
from photofinish.results.intervals import has_width
from photofinish.results.schema import Advice, Interval, Row, Scaling

# Two processes with the same code can differ by this much, whatever their intervals say.
MIN_GAIN = 1.05
OUTSIDE_THE_MODEL = ("input", "throttled", "communication")
BOUND_BY = {
    "input": "waiting for its input",
    "launch": "the overhead of launching operators",
    "compute": "arithmetic",
    "bandwidth": "memory bandwidth",
    "optimizer": "the optimizer",
    "capacity": "a lack of memory",
    "throttled": "a throttled GPU",
    "communication": "communication between ranks",
}


def tables(section: Section) -> list[Table]:
    """Returns the tables of scaling, bounds, telemetry and estimates that have any figures."""
    diagnosed = [row for row in section.rows if row.diagnosis]
    watched = [row for row in diagnosed if row.telemetry]
    own = [(row, row) for row in section.rows if row.estimate_bytes]
    scaled = [_scaling(section, row, row.scaling) for row in section.rows if row.scaling]
    return [
        *filled("Scaling, with that batch on each rank", scaled),
        *filled("What holds each step back", [_position(section, row) for row in diagnosed]),
        *filled("The GPU under a stream of steps", [_state(section, row) for row in watched]),
        *estimates.errors(own, section.label),
    ]


def diagnoses(section: Section) -> Iterator[str]:
    """Words the diagnosis of each baseline, and of rows limited by something outside the model."""
    for row in section.rows:
        found = row.diagnosis
        if not found or not (row.is_baseline or found.bound in OUTSIDE_THE_MODEL):
            continue
        bound = found.bound if found.bound == "throttled" else f"{found.bound}-bound"
        text = f"{section.label(row)} at batch {row.batch_size} is {bound}"
        text += "." if row.status == "oom" else f": {'; '.join(found.evidence)}."
        helpful = sorted(filter(_helps, found.advice), key=lambda each: -(each.throughput or 0))
        if helpful:
            text += f" Measured to help: {'; '.join(_outcome(each, row) for each in helpful)}."
        if useless := [each for each in found.advice if not _helps(each)]:
            text += f" No clear gain: {'; '.join(_outcome(each, row) for each in useless)}."
        yield text


def bottleneck(section: Section) -> str | None:
    """Says in a sentence or two what holds the baseline back, and which remedy gained most."""
    sizes: dict[str, list[str]] = defaultdict(list)
    remedies = []
    for row in section.rows:
        if row.is_baseline and row.diagnosis:
            where = f" on {row.device}" if len(section.devices) > 1 else ""
            sizes[row.diagnosis.bound].append(f"{row.batch_size}{where}")
            remedies += [(each, row) for each in row.diagnosis.advice if _helps(each)]
    if not sizes:
        return None
    causes = (f"{BOUND_BY[bound]} at batch {listed(at)}" for bound, at in sizes.items())
    text = f"Bottleneck: the baseline is held back by {', and by '.join(causes)}."
    if not remedies:
        return text
    advice, row = max(remedies, key=lambda pair: pair[0].gain.value if pair[0].gain else 0)
    return f"{text} At batch {row.batch_size}, this helped most: {_outcome(advice, row)}."


def intensity(row: Row) -> float | None:
    return row.work.flops / row.work.bytes if row.work and row.work.bytes else None


def reached_tflops(row: Row) -> float | None:
    return row.work.flops / row.latency_ms.median / 1e9 if row.work and row.latency_ms else None


def _helps(advice: Advice) -> bool:
    """Tells whether a remedy helped. If the baseline did not fit, running at all is a gain."""
    gain = advice.gain
    return not advice.failure and (gain is None or _is_clear(gain))


def _is_clear(gain: Interval) -> bool:
    return has_width(gain) and gain.low > 1 and gain.value > MIN_GAIN


def _outcome(advice: Advice, row: Row) -> str:
    what = advice.backend if advice.batch_size == row.batch_size else f"batch {advice.batch_size}"
    result = ratio(advice.gain) if advice.gain else f"{figure(advice.throughput or 0)} samples/s"
    return f"{advice.action} ({what}), {advice.failure or result}"


def _position(section: Section, row: Row) -> dict[str, str]:
    per_byte, reached = intensity(row), reached_tflops(row)
    ceiling = row.work.tflops if row.work and reached else None
    return {
        "variant": section.label(row),
        "batch": str(row.batch_size),
        "bound by": row.diagnosis.bound if row.diagnosis else "",
        "FLOP a byte": figure(per_byte) if per_byte else "",
        "TFLOP/s": figure(reached) if reached else "",
        "ceiling": figure(ceiling) if ceiling else "",
        "MFU": f"{row.mfu:.1%}" if row.mfu else "",
    }


def _scaling(section: Section, row: Row, scaling: Scaling) -> dict[str, str]:
    share, alone_ms = scaling.efficiency, [rank.alone_ms for rank in scaling.ranks] or [0]
    peaks = [peak for rank in scaling.ranks if (peak := rank.memory_mb.process_peak)]
    return {
        "variant": section.label(row),
        "batch": str(row.batch_size),
        "ranks": f"{row.processes}{' on shared cores' if row.ran.get('shares_cores') else ''}",
        "samples/s": figure(row.throughput or 0),
        "efficiency": percent(share) if share else "",
        "exposed communication, ms": figure(scaling.exposed_ms),
        "of the step": percent(scaling.exposed_share),
        "slowest rank": str(scaling.slowest_rank),
        "a rank by itself, ms": span(alone_ms),
        "MB a rank": span(peaks) if peaks else "",
    }


def _state(section: Section, row: Row) -> dict[str, str]:
    def shown(quantity: str, form: str = "{:,.0f}") -> str:
        return "" if (value := row.typical(quantity)) is None else form.format(value)

    reasons = sorted({reason for each in row.settled_telemetry for reason in each.throttle})
    return {
        "variant": section.label(row),
        "batch": str(row.batch_size),
        "busy": shown("utilization", "{:.0%}"),
        "W": shown("power_w"),
        "°C": shown("temperature_c"),
        "MHz": shown("clock_mhz"),
        "throttled by": listed(reasons) if reasons else "nothing",
    }
