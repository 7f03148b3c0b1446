"""Rows with chosen figures, for the code that reads result files."""

import dataclasses
import json

from photofinish.results.schema import (
    Final,
    Interval,
    Latency,
    Machine,
    Memory,
    Quality,
    Results,
    Row,
    Speedup,
)


def row(name, speedup=1.0, f1=0.9, agreement=1.0, **fields):
    change = None if f1 is None else Interval(value=f1 - 0.9, low=-0.1, high=0.1)
    measured = {
        "model": "net",
        "status": "ok",
        "latency_ms": Latency(median=12 / speedup),
        "throughput": 4e3 * speedup / 12,
        "speedup": Speedup(value=speedup, low=speedup * 0.99, high=speedup * 1.01),
        "memory_mb": Memory(process_peak=100 / speedup),
        "quality": Quality(
            examples=9, f1=f1, f1_change=change, agreement=agreement, output_error=0.1
        ),
    }
    place = {"machine": "m1", "scenario": "inference", "device": "cpu", "batch_size": 4}
    identity = {"id": name, "backend": name, "baseline_id": "base"}
    return Row(**identity | place | measured | fields)


def results(*rows, finals=()):
    return Results(machines={"m1": Machine(cpu="A CPU")}, rows=list(rows), finals=list(finals))


def final(first, second, winner):
    return Final(first=first, second=second, winner=winner, pair_ratios=[], value=1, low=1, high=1)


def save(path, *rows):
    path.write_text(json.dumps(dataclasses.asdict(results(*rows))))
    return str(path)
