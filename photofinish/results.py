"""The result format, as values. `docs/results.md` describes each field."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from photofinish.errors import InputError
from photofinish.older_logs import from_older_log, is_older_log

FORMAT = 1
LENGTHS = ("prompt_tokens", "new_tokens", "beams", "phase")
Status = Literal["ok", "wrong", "unavailable", "failed", "oom", "timeout"]


@dataclass(frozen=True, kw_only=True)
class Machine:
    cpu: str
    cpu_features: list[str] = field(default_factory=list)
    cores: int | None = None
    gpu: str | None = None
    gpu_memory_mb: int | None = None
    system: str | None = None
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a row may lose and still be sound."""

    max_f1_drop: float = 0.01
    min_agreement: float = 0.99
    min_cosine: float = 0.99
    max_output_error: float = 0.1
    max_perplexity_rise: float = 0.02


@dataclass(frozen=True, kw_only=True)
class Interval:
    """An estimate with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Latency:
    median: float
    p95: float | None = None
    p99: float | None = None
    rounds: list[list[float]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Speedup(Interval):
    round_ratios: list[float] = field(default_factory=list)
    paired: bool = True
    baseline_ms: float | None = None


@dataclass(frozen=True, kw_only=True)
class Memory:
    max_allocated: float | None = None
    process_peak: float | None = None
    idle: float | None = None
    kv_cache: float | None = None


@dataclass(frozen=True, kw_only=True)
class Quality:
    examples: int
    accuracy: float | None = None
    f1: float | None = None
    agreement: float | None = None
    f1_change: Interval | None = None
    output_error: float | None = None
    cosine: float | None = None
    beats_chance: bool | None = None
    perplexity: float | None = None
    perplexity_ratio: Interval | None = None
    same_tokens: float | None = None


@dataclass(frozen=True, kw_only=True)
class Ceilings:
    """The device's measured limits, and the shares of them that decode and prefill reach."""

    bandwidth_gb_s: float
    tflops: float | None = None
    decode_share: float | None = None
    prefill_share: float | None = None


@dataclass(frozen=True, kw_only=True)
class Row:
    id: str
    baseline_id: str
    machine: str
    params: dict[str, Any] = field(default_factory=dict)
    scenario: str
    model: str
    backend: str
    device: str
    batch_size: int
    status: Status
    reason: str | None = None
    latency_ms: Latency | None = None
    throughput: float | None = None
    speedup: Speedup | None = None
    memory_mb: Memory | None = None
    quality: Quality | None = None
    build_s: float | None = None
    build_cached: bool | None = None
    load_s: float | None = None
    first_call_ms: float | None = None
    energy_j: float | None = None
    ttft_ms: float | None = None
    prefill_ms: Latency | None = None
    prefill_tokens_per_s: float | None = None
    token_ms: Latency | None = None
    decode_tokens_per_s: float | None = None
    decode_speedup: Speedup | None = None
    joules_per_token: float | None = None
    ceilings: Ceilings | None = None
    warmup_calls: int | None = None
    yardstick_ms: list[float] = field(default_factory=list)
    request: str | None = None
    ran: dict[str, Any] = field(default_factory=dict)

    @property
    def is_baseline(self) -> bool:
        return self.id == self.baseline_id

    @property
    def name(self) -> str:
        """The variant, and what tells the row from others of that variant."""
        pruning = self.params.get("pruning")
        return f"{self.backend} pruned {pruning}" if pruning else self.backend

    @property
    def generates(self) -> bool:
        return self.scenario == "generation"

    @property
    def lengths(self) -> str:
        """What tells a model's generation rows apart, in words; for other rows, nothing."""
        if not self.generates:
            return ""
        prompt, new, beams, phase = (self.params.get(key) for key in LENGTHS)
        words = [f"{prompt} prompt + {new} new tokens"]
        words += [f"{beams} beams"] * (beams not in (None, 1))
        return ", ".join(words + [f"{phase} alone"] * (phase not in (None, "both")))


@dataclass(frozen=True, kw_only=True)
class Final(Interval):
    """Two rows in fresh pairs of workers. The interval is on `first`'s speed over `second`'s."""

    first: str
    second: str
    pair_ratios: list[float]
    winner: str | None


@dataclass(frozen=True, kw_only=True)
class Probe:
    batch_size: int
    throughput: float
    process_peak: float | None = None


@dataclass(frozen=True, kw_only=True)
class Search:
    """The baseline over growing batches. `limit` says why none larger than `largest` was run."""

    model: str
    device: str
    probes: list[Probe]
    knee: int
    largest: int
    limit: str
    lengths: str = ""


@dataclass(frozen=True, kw_only=True)
class Results:
    format: int = FORMAT
    created: str | None = None
    limits: Limits = Limits()
    machines: dict[str, Machine] = field(default_factory=dict)
    finals: list[Final] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)
    requests: dict[str, dict[str, Any]] = field(default_factory=dict)
    rows: list[Row]


def read_results(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
        found = document.get("format") if isinstance(document, dict) else None
        if isinstance(found, int) and found > FORMAT:
            raise InputError(
                f"{path} has result format {found}, and this photofinish reads up to {FORMAT}; "
                "upgrade photofinish"
            )
        if is_older_log(document):
            document = from_older_log(document)
        elif found != FORMAT:
            raise ValueError('it has no "format" number')
        results = _parse(Results, document, "")
        for row in results.rows:
            _check_row(row, results)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not a photofinish result file ({error}); "
            "give a JSON file that `photofinish run` wrote"
        ) from error
    return results


def _check_row(row: Row, results: Results) -> None:
    if row.machine not in results.machines:
        raise ValueError(f"row {row.id} names the unknown machine {row.machine}")
    positive: list[float] = [row.batch_size]
    for times in filter(None, (row.latency_ms, row.prefill_ms, row.token_ms)):
        positive += [times.median, *(min(each, default=0) for each in times.rounds)]
    positive += row.yardstick_ms
    rise = row.quality.perplexity_ratio if row.quality else None
    for ratio in filter(None, (row.speedup, row.decode_speedup, rise)):
        positive += [ratio.value, ratio.low, ratio.high]
    if min(positive) <= 0:
        raise ValueError(f"row {row.id} has a batch size, latency or ratio of zero or less")


_hints = functools.cache(typing.get_type_hints)


def _parse(kind: Any, value: Any, where: str) -> Any:
    """Builds `kind` from JSON. Fields that this version does not know are passed over."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin is types.UnionType:
        return None if value is None else _parse(arguments[0], value, where)
    if origin is Literal and value in arguments:
        return value
    if origin is list and isinstance(value, list):
        return [_parse(arguments[0], item, where) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _parse(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        known = {key: hint for key, hint in _hints(kind).items() if key in value}
        fields = {key: _parse(hint, value[key], f"{where}.{key}") for key, hint in known.items()}
        try:
            return kind(**fields)
        except TypeError as error:
            raise ValueError(f"{where[1:] or 'it'} lacks {str(error).split(': ')[-1]}") from error
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return value
    if kind is not float and type(value) is kind:
        return value
    raise ValueError(f"{where[1:]} cannot be {str(value)[:40]!r}")
