"""Converts the `benchmark_log.json` of softwaremill/model_optimization to a result document.

Its rows keep their own names, since photofinish did not run or check them.
"""

import math
from typing import Any

ON_THE_CPU = {"BenchmarkCPU", "BenchmarkONNX", "BenchmarkTensorPruning"}
ON_THE_CPU |= {"BenchmarkTensorDynamicQuantization"}
INT8 = ("BenchmarkTensorPTQ", "BenchmarkTensorDynamicQuantization")
BASELINES = {"cpu": "BenchmarkCPU FP32", "cuda": "BenchmarkCUDA FP32"}
TIME, MEMORY, F1 = "mean_inference_time_per_batch", "max_memory_usage", "mean_f1"

Entry = dict[str, Any]


def is_older_log(document: Any) -> bool:
    models = document.values() if isinstance(document, dict) else ()
    entries = (entry for each in models if isinstance(each, list) for entry in each)
    return any(isinstance(entry, dict) and "benchmark_name" in entry for entry in entries)


def from_older_log(log: dict[str, Any], scenario: str) -> dict[str, Any]:
    """Converts a log to rows of `scenario`.

    The log only grows, so the last entry for a variant and batch size counts.
    """
    latest: dict[tuple[str, str, str, int], Entry] = {}
    for model, entries in log.items():
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
            named = isinstance(entry, dict) and isinstance(entry.get("benchmark_name"), str)
            if not (named and type(entry.get("batch_size")) is int and TIME in entry):
                raise ValueError(
                    f"entry {number} of {model} needs a benchmark_name, a batch_size and a {TIME}"
                )
            entry["benchmark_name"] = entry["benchmark_name"].strip()
            on_gpu = entry.get("use_cuda", entry["benchmark_name"] not in ON_THE_CPU)
            latest[model, "cuda" if on_gpu else "cpu", _name(entry), entry["batch_size"]] = entry
    rows = []
    for (model, device, name, size), entry in latest.items():
        own, baseline = ((model, device, each, size) for each in (name, BASELINES[device]))
        case = {"model": model, "device": device, "backend": name, "batch_size": size}
        identity = {"id": repr(own), "baseline_id": repr(baseline), "machine": "m1"}
        # Without the baseline's F1, the best of the model's FP32 entries stands in.
        full = (e for key, e in latest.items() if key[0] == model and key[2].endswith("FP32"))
        best = max((f1 for e in full if (f1 := _number(e, F1)) is not None), default=None)
        own_f1 = _number(latest.get(baseline, {}), F1)
        figures = _figures(entry, latest.get(baseline, {}), best if own_f1 is None else own_f1)
        rows.append(case | identity | figures | {"scenario": scenario})
    machine = {"cpu": "an unrecorded CPU", "gpu": "an unrecorded GPU"}
    return {"machines": {"m1": machine}, "rows": rows}


def _name(entry: Entry) -> str:
    name = entry["benchmark_name"]
    precision = "INT8" if name in INT8 else "FP16" if entry.get("use_fp16") else "FP32"
    if "amount" in entry:
        name += f" {entry['amount']}{' structured' if entry.get('structural_pruning') else ''}"
    return f"{name}{' JIT' if entry.get('use_jit') else ''} {precision}"


def _figures(entry: Entry, baseline: Entry, baseline_f1: float | None) -> dict[str, Any]:
    figures: dict[str, Any] = {"params": {"older_log": True}}
    if not (time_ms := _number(entry, TIME)):
        return figures | {"status": "failed", "reason": f"its time is logged as {entry[TIME]}"}
    figures |= {
        "status": "ok",
        "latency_ms": {"median": time_ms},
        "throughput": entry["batch_size"] * 1e3 / time_ms,
        "memory_mb": {"max_allocated": _number(entry, MEMORY) or None},
        "ran": {"precision": _name(entry)[-4:].lower()},
    }
    if baseline_ms := _number(baseline, TIME):
        figures["speedup"] = _exactly(baseline_ms / time_ms) | {"paired": False}
    f1 = _number(entry, F1)
    change = None if f1 is None or baseline_f1 is None else _exactly(f1 - baseline_f1)
    return figures | {"quality": {"examples": 0, "f1": f1, "f1_change": change}}


def _number(entry: Entry, key: str) -> float | None:
    value: Any = entry.get(key)
    return value if type(value) in (int, float) and 0 <= value < math.inf else None


def _exactly(value: float) -> dict[str, Any]:
    return dict.fromkeys(("value", "low", "high"), value)
