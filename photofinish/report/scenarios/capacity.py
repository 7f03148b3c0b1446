"""The verdict, tables and chart of capacity rows: what each setting holds within a p99 limit."""

import itertools
import math
from collections.abc import Iterator

from photofinish.report import lengths, metrics
from photofinish.report.plotting import COLOURS, Chart, axis_of, chart_of, plain
from photofinish.report.scenarios.view import Answer, TableView
from photofinish.report.sections import Section, own_option
from photofinish.report.tables import status_text
from photofinish.report.text import Table, counted, figure, filled, listed, ratio
from photofinish.results import ranking
from photofinish.results.schema import Capacity, Row

# A load generator that works for more of the time than this may be what limits the rate.
MAX_GENERATOR_SHARE = 0.5
# The first trial is at the simulated capacity. Steady machines reach about 0.9 of that.
MIN_SHARE_OF_SIMULATED = 0.75


def verdict(section: Section) -> list[str]:
    ran = [row for row in _ranked(section) if not section.why_unsound(row)]
    if not ran:
        if any(row.left_out for row in section.rows):
            return ["The time budget ended before any setting was measured; raise --time-budget."]
        if any(row.status == "ok" for row in section.rows):
            return ["No measured setting is within the limits on quality."]
        return ["No setting could be measured."]
    if not (best := ran[0]).capacity:
        return [f"No setting meets the limit. {_lowest_p99(section, ran)}".strip()]
    said = [f"Serve {_title(section, best)}.", *findings(section, best, None)]
    near = (row for row in ran[1:] if ranking.holds_as_much(row, best))
    if tied := [_title(section, row) for row in near]:
        said.append(f"Too close to call: {'; '.join(tied)}.")
    return [said[0], " ".join(said[1:]), _quality(section, best), *doubts(best)]


def findings(section: Section, row: Row, rate: float | None) -> list[str]:
    capacity = row.capacity
    if capacity is None:
        return []
    trial, baseline = capacity.trial, _baseline_of(section, row)
    said = [
        f"One machine holds {figure(capacity.value)} requests/s (95% interval {_span(capacity)}), "
        f"measured on {trial.requests:,} requests with a p99 of {figure(trial.p99_ms)} ms."
    ]
    if baseline and not row.is_baseline:
        batching = "no batching" if baseline.batch_size == 1 else "no wait"
        other = f"{baseline.name} with one instance and {batching}"
        if row.speedup:
            said.append(f"That is {ratio(row.speedup)} the traffic of {other}.")
        elif baseline.requests_per_s == 0:
            said.append(f"The baseline, {other}, misses the limit at any rate.")
    if (memory := row.memory_mb) and memory.process_peak:
        idle = f"{figure(memory.idle)} MB for " if memory.idle else ""
        base = "Python and its libraries" if row.device == "cpu" else "CUDA's contexts"
        said.append(f"Its instances take {figure(memory.process_peak)} MB, on top of {idle}{base}.")
    if cost := section.cost_per_million(row):
        said.append(f"A million requests cost {figure(cost)} at full load.")
    rate = rate or own_option(row, section.requests, "rate")
    if isinstance(rate, float) and rate > 0:
        likely, safe = (math.ceil(rate / each) for each in (capacity.value, capacity.low))
        at_worst = f", or {safe:,} at the interval's low end" if safe > likely else ""
        said.append(f"{rate:,.10g} requests/s need {counted(likely, 'machine')}{at_worst}.")
    return said


def doubts(row: Row) -> Iterator[str]:
    if missed := [each for each in row.trials if not each.met and each.rate <= _rate(row)]:
        worst = max(missed, key=lambda each: each.p99_ms)
        how = "was overloaded" if worst.overloaded else f"had a p99 of {figure(worst.p99_ms)} ms"
        yield (
            f"Another trial at this rate or below {how}. The machine is not steady, so leave some "
            "headroom."
        )
    simulated = row.trials[0].rate if row.trials else 0
    if 0 < _rate(row) < MIN_SHARE_OF_SIMULATED * simulated:
        yield (
            f"Its service times would allow about {figure(simulated)} requests/s. Pauses of the "
            "machine may have set this capacity, and another run can then fall outside the "
            "interval. Measure again with more free cores."
        )
    if row.capacity and (share := row.capacity.trial.generator_busy_share) > MAX_GENERATOR_SHARE:
        yield (
            f"The load generator worked for {share:.0%} of the time, so the machine may hold more."
        )


def facts(section: Section) -> dict[str, object]:
    params = section.rows[0].params
    found = {
        "Requests": f"{params.get('dataset', 'unnamed data')} in Poisson arrivals",
        "Inputs": lengths.sizes_in_words(section.rows[0]),
        "Weights": "random" if section.random_weights else params.get("checkpoint"),
    }
    return {name: value for name, value in found.items() if value}


def tables(section: Section) -> list[Table]:
    def setting(row: Row) -> dict[str, str]:
        timed, memory = row.latency_ms, row.memory_mb
        held = f"{figure(c.value)} ({_span(c)})" if (c := row.capacity) else "0"
        wait = row.params.get("max_wait_ms")
        return {
            "variant": section.label(row) + (" †" if timed and section.why_unsound(row) else ""),
            **{key: str(row.params.get(key)) for key in ("instances", "threads")},
            "batch": str(row.batch_size),
            "wait": figure(wait) if isinstance(wait, float) and row.batch_size > 1 else "",
            "requests/s": held if row.status == "ok" else status_text(row),
            "p99": figure(timed.p99) if timed and timed.p99 else "",
            "MB": figure(memory.process_peak) if memory and memory.process_peak else "",
        }

    trials = [
        {
            "setting": _title(section, row),
            "requests/s": figure(trial.rate),
            "requests": f"{trial.requests:,}",
            "mean wait, ms": figure(trial.mean_wait_ms) if trial.mean_wait_ms else "",
            "median, ms": figure(trial.median_ms),
            "p99, ms": figure(trial.p99_ms),
            "limit": "met" if trial.met else "overloaded" if trial.overloaded else "missed",
            "generator busy": f"{trial.generator_busy_share:.0%}",
            "its p99 delay, ms": figure(trial.generator_lag_ms),
        }
        for row in _ranked(section)
        for trial in sorted(row.trials, key=lambda each: each.rate)
    ]
    settings = list(map(setting, _ranked(section)))
    return [
        *filled("Measured settings, with 95% intervals and times in ms", settings),
        *filled("Trials", trials),
    ]


def remarks(section: Section) -> Iterator[str]:
    side = "outside" if section.rows[0].params.get("processing") == "outside" else "inside"
    yield (
        "Latency runs from a request's planned arrival to its answer, so queueing counts. Pre- and "
        f"post-processing are {side} it, and HTTP is outside."
    )
    if any(
        row.requests_per_s == 0 and row.latency_ms and row.latency_ms.p99 for row in section.rows
    ):
        yield "A setting that holds no traffic shows its p99 for one request at a time."
    for row in _ranked(section):
        if reason := section.why_unsound(row):
            state = "not sound" if row.status == "ok" else status_text(row)
            yield f"{_title(section, row)} ({state}): {reason.rstrip('.')}."


def charts(section: Section) -> list[Chart]:
    rows, traces = [row for row in _ranked(section) if row.trials], []
    for row, colour in zip(rows, itertools.cycle(COLOURS[1:])):
        trials = sorted(row.trials, key=lambda each: each.rate)
        symbols = ["circle" if each.met else "x" for each in trials]
        trace = {
            "x": [each.rate for each in trials],
            "y": [each.p99_ms for each in trials],
            "name": plain(_title(section, row)),
            "mode": "lines+markers",
            "marker": {"color": COLOURS[0] if row.is_baseline else colour, "symbol": symbols},
        }
        traces.append(trace)
    if not traces:
        return []
    highest = max(each.rate for row in rows for each in row.trials)
    limit = {
        "x": [0, highest],
        "y": [rows[0].params.get("max_p99_ms")] * 2,
        "name": "the limit",
        "mode": "lines",
        "line": {"color": COLOURS[0], "dash": "dash", "width": 1},
    }
    axes = axis_of("requests/s", rangemode="tozero"), axis_of("p99, ms", rangemode="tozero")
    return [chart_of("Latency against load", [*traces, limit], *axes, legend=True)]


def _ranked(section: Section) -> list[Row]:
    return sorted(section.rows, key=lambda row: (row.status != "ok", -_rate(row)))


def _rate(row: Row) -> float:
    return row.requests_per_s or 0


def _baseline_of(section: Section, row: Row) -> Row | None:
    return next((each for each in section.rows if each.id == row.baseline_id), None)


def _title(section: Section, row: Row) -> str:
    return f"{section.label(row)} as {row.group_label}"


def _span(capacity: Capacity) -> str:
    return f"{figure(capacity.low)}–{figure(capacity.high)}"


def _lowest_p99(section: Section, rows: list[Row]) -> str:
    tails = [(row.latency_ms.p99, row) for row in rows if row.latency_ms and row.latency_ms.p99]
    if not tails:
        return ""
    p99, row = min(tails, key=lambda pair: pair[0])
    return (
        f"The lowest p99 is {figure(p99)} ms, from {_title(section, row)}, with one request at a "
        "time. Any traffic needs a limit above that."
    )


def _quality(section: Section, row: Row) -> str:
    if reason := section.why_unchecked(row):
        return f"Its quality is not checked: {reason}."
    quality, figures = row.quality, []
    if quality and (score := quality.deciding) and score.change:
        change = metrics.change_text(score, score.change.value)
        figures.append(f"{score.title} is {metrics.value_text(score)} ({change})")
    elif quality and quality.cosine is not None:
        figures.append(f"the cosine similarity is {quality.cosine:.4f}")
    elif quality and quality.agreement is not None:
        figures.append(f"{quality.agreement:.1%} of its predictions are the baseline's")
    return f"It is sound: {listed(figures)}." if figures else "It is sound."


VIEW = TableView(
    title="capacities",
    facts=facts,
    tables=tables,
    remarks=remarks,
    charts=charts,
    answer=Answer(verdict=verdict, findings=findings, doubts=doubts),
)
