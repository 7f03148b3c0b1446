"""Flattens rows into records for a spreadsheet or a data frame."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from photofinish.report.ceilings import untrusted
from photofinish.report.sections import Section
from photofinish.results.intervals import has_width
from photofinish.results.schema import CATEGORIES, KL, LENGTHS, PHASES, SPREAD, Interval, Row

FORMULA_STARTS = ("=", "+", "-", "@")
RATES = ("ttft_ms", "prefill_tokens_per_s", "decode_tokens_per_s", "joules_per_token")
COPIED = ("bytes", "gb_per_s", "share_of_copy", "gpu_ms", "cpu_ms")
SERVING = ("max_p99_ms", "processing", "instances", "threads", "max_wait_ms")
ESTIMATED = ("fits", "largest_batch", "roofline_ms", "operators_ms")
LEARNED = ("learned_ms", "learned_low_ms", "learned_high_ms", "learned_guessed")


def records(sections: Sequence[Section]) -> list[dict[str, Any]]:
    return [_record(row, section) for section in sections for row in section.rows]


def to_csv(sections: Sequence[Section]) -> str:
    found = records(sections)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(found[0])
    writer.writerows([_as_text(value) for value in record.values()] for record in found)
    return text.getvalue()


def _as_text(value: Any) -> Any:
    """Puts text on one line, after an apostrophe if a spreadsheet would run it as a formula."""
    if not isinstance(value, str):
        return value
    line = " ".join(value.split())
    return f"'{line}" if line.startswith(FORMULA_STARTS) else line


def _mean_ms(row: Row, section: Section) -> float | None:
    if row.latency_ms and section.from_older_log:
        return row.latency_ms.median
    rounds = row.latency_ms.rounds if row.latency_ms else []
    return float(f"{sum(map(sum, rounds)) / sum(map(len, rounds)):.5g}") if rounds else None


def _record(row: Row, section: Section) -> dict[str, Any]:
    def of(part: object, name: str) -> Any:
        return getattr(part, name, None)

    def ends(name: str, interval: Interval | None) -> dict[str, float | None]:
        shown = interval if interval and has_width(interval) else None
        return {f"{name}_low": of(shown, "low"), f"{name}_high": of(shown, "high")}

    change, state = of(row.quality, "f1_change"), section.state(row)
    divergence = row.quality.scores.get(KL) if row.quality else None
    deciding = of(row.quality, "deciding")
    warnings = [*dict.fromkeys(row.warnings), untrusted([row])]
    scores = ("examples", "accuracy", "f1", "agreement", "cosine", "output_error")
    return {
        "model": row.model,
        "source": section.source,
        "hardware": section.hardware(row.device),
        "backend": row.backend,
        "pruning": row.pruning,
        "device": row.device,
        "batch_size": row.batch_size,
        "status": row.status,
        "sound": state == "sound",
        "reason": section.why_unsound(row) or section.why_unchecked(row),
        "baseline": row.is_baseline,
        "random_weights": section.random_weights,
        "median_ms": None if section.from_older_log else of(row.latency_ms, "median"),
        "mean_ms": _mean_ms(row, section),
        "p95_ms": of(row.latency_ms, "p95"),
        "p99_ms": of(row.latency_ms, "p99"),
        "throughput": row.throughput,
        "speedup": of(row.speedup, "value"),
        **ends("speedup", row.speedup),
        "process_peak_mb": of(row.memory_mb, "process_peak"),
        "max_allocated_mb": of(row.memory_mb, "max_allocated"),
        **{name: of(row.quality, name) for name in scores},
        "f1_change": of(change, "value"),
        **ends("f1_change", change),
        "energy_j": row.energy_j,
        "cost_per_million": section.cost_per_million(row),
        "build_s": row.build_s,
        "scenario": row.scenario,
        **{name: row.params.get(name) for name in LENGTHS},
        **{name: getattr(row, name) for name in RATES},
        "token_ms": of(row.token_ms, "median"),
        "token_p95_ms": of(row.token_ms, "p95"),
        "token_p99_ms": of(row.token_ms, "p99"),
        "decode_speedup": of(row.decode_speedup, "value"),
        "prefill_share": of(row.ceilings, "prefill_share"),
        "decode_share": of(row.ceilings, "decode_share"),
        "kv_cache_mb": of(row.memory_mb, "kv_cache"),
        "perplexity": of(row.quality, "perplexity"),
        "perplexity_ratio": of(of(row.quality, "perplexity_ratio"), "value"),
        "case": row.params.get("case"),
        "tokens_per_s": row.tokens_per_s,
        **{f"{name}_ms": (row.phases_ms or {}).get(name) for name in PHASES},
        "epoch_s": row.epoch_s,
        "cost_per_epoch": section.cost_per_epoch(row),
        "mfu": row.mfu,
        "bound": of(row.diagnosis, "bound"),
        "gpu_utilization": row.typical("utilization"),
        "parameters": row.parameters,
        **{
            f"estimate_{name}_bytes": (row.estimate_bytes or {}).get(name)
            for name in ("total", *CATEGORIES)
        },
        **{name: of(row.estimate, name) for name in ESTIMATED},
        "machine": row.machine,
        "node": row.node,
        **{name: row.params.get(name) for name in (*SPREAD, "layout")},
        "scaling_efficiency": of(of(row.scaling, "efficiency"), "value"),
        **{name: of(row.scaling, name) for name in ("exposed_ms", "slowest_rank")},
        **{name: getattr(row, name) for name in COPIED},
        "state": state,
        "warnings": " ".join(filter(None, warnings)) or None,
        "metric": of(row.quality, "deciding_name"),
        "metric_value": of(deciding, "value"),
        "metric_change": of(of(deciding, "change"), "value"),
        **ends("metric_change", of(deciding, "change")),
        "estimated_loss": of(of(row.quality, "estimated_loss"), "value"),
        **ends("estimated_loss", of(row.quality, "estimated_loss")),
        "kl": of(divergence, "value"),
        **ends("kl", of(divergence, "change")),
        "ttft_p95_ms": of(row.prefill_ms, "p95"),
        "ttft_p99_ms": of(row.prefill_ms, "p99"),
        "left_out": row.left_out,
        "artifact_mb": row.artifact_mb,
        "requests_per_s": row.requests_per_s,
        **ends("requests_per_s", row.capacity),
        **{name: row.params.get(name) for name in SERVING},
        **{name: of(row.estimate, name) for name in LEARNED},
    }
