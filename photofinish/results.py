"""The result format, as values. `docs/results.md` describes each field."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import statistics
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from photofinish.errors import InputError
from photofinish.older_logs import from_older_log, is_older_log

FORMAT = 1
MB = 2**20
LENGTHS = ("prompt_tokens", "new_tokens", "beams", "phase")
RECIPE = ("precision", "compile", "graphs", "fused", "channels_last", "checkpointing", "workers")
SPREAD = ("strategy", "world_size")
PHASES = ("data", "transfer", "forward", "backward", "optimizer")
CATEGORIES = (
    *("parameters", "buffers", "gradients", "activations"),
    *("temporaries", "optimizer", "kv_cache", "other"),
)
Bound = Literal[
    "input", "launch", "compute", "bandwidth", "optimizer", "capacity", "throttled", "communication"
]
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
    losses: list[float | None] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Ceilings:
    """The device's measured limits, and the shares of them that decode and prefill reach."""

    bandwidth_gb_s: float
    tflops: float | None = None
    decode_share: float | None = None
    prefill_share: float | None = None


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What goes with a row's `estimate_bytes`. `guessed` says why it is no more than a guess."""

    reserved_bytes: int | None = None
    modules: dict[str, dict[str, int]] = field(default_factory=dict)
    attention: list[str] = field(default_factory=list)
    guessed: str | None = None
    gpu: str | None = None
    capacity_bytes: int | None = None
    fits: bool | None = None
    largest_batch: int | None = None
    roofline_ms: float | None = None
    operators_ms: float | None = None
    timed_on: str | None = None


@dataclass(frozen=True, kw_only=True)
class Work:
    """An eager step's, with the device's measured ceilings and the least times that they allow."""

    flops: int
    bytes: int
    operators: int
    tflops: float | None = None
    bandwidth_gb_s: float
    compute_ms: float
    memory_ms: float


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A GPU's state at one moment. `throttle` names what holds its clock down."""

    time_s: float
    utilization: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    clock_mhz: float | None = None
    top_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    throttle: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Advice:
    """A remedy that was tried: its `gain` in samples a second, or why it is of no use."""

    action: str
    backend: str
    batch_size: int
    throughput: float | None = None
    gain: Interval | None = None
    failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    bound: Bound
    evidence: list[str]
    advice: list[Advice] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Rank:
    """One of a row's processes. `alone_ms` is its step with nothing sent or received."""

    host: str
    alone_ms: float
    memory_mb: Memory


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """`efficiency` is a rank's throughput over that of the same variant in one plain process."""

    efficiency: Interval | None = None
    exposed_ms: float
    exposed_share: Interval
    slowest_rank: int
    ranks: list[Rank]


@dataclass(frozen=True, kw_only=True)
class Row:
    id: str
    baseline_id: str
    machine: str
    node: str | None = None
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
    phases_ms: dict[str, float] | None = None
    tokens_per_s: float | None = None
    epoch_s: float | None = None
    scaling: Scaling | None = None
    bytes: int | None = None
    gb_per_s: float | None = None
    share_of_copy: float | None = None
    gpu_ms: float | None = None
    cpu_ms: float | None = None
    parameters: int | None = None
    estimate_bytes: dict[str, int] | None = None
    estimate: Estimate | None = None
    work: Work | None = None
    mfu: float | None = None
    telemetry: list[Reading] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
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
        if self.estimates:
            return ", ".join(filter(None, [self.backend, str(self.params.get("case") or "")]))
        pruning = self.params.get("pruning")
        return f"{self.backend} pruned {pruning}" if pruning else self.backend

    @property
    def place(self) -> str:
        """What tells its heat from the others of that model, setting and device."""
        return str(self.params.get("layout") or f"batch {self.batch_size}")

    @property
    def processes(self) -> int:
        count = self.trains and self.params.get("world_size")
        return count if type(count) is int and 0 < count < 2**32 else 1

    @property
    def samples(self) -> int:
        """Those of a call, over all its processes."""
        return self.batch_size * self.processes

    def shared_out(self, rounds_ms: list[list[float]]) -> list[list[float]]:
        """Its calls' times for each batch, of which every process takes one."""
        count = self.processes
        return [[sample / count for sample in each] for each in rounds_ms]

    @property
    def generates(self) -> bool:
        return self.scenario == "generation"

    @property
    def trains(self) -> bool:
        return self.scenario == "training"

    @property
    def estimates(self) -> bool:
        return self.scenario == "estimate"

    @property
    def setting(self) -> str:
        """What sets a model's rows in separate tables, in words; for inference, nothing."""
        if self.estimates:
            return f"{self.params.get('of')}, estimated"
        if not self.generates:
            return {"training": "training", "copyout": "copy-out"}.get(self.scenario, "")
        return lengths_in_words(self.params)

    @property
    def settled(self) -> list[Reading]:
        """The later half of the telemetry, since the driver's figures lag behind."""
        return self.telemetry[len(self.telemetry) // 2 :]

    def typical(self, quantity: str) -> float | None:
        values = [value for each in self.settled if (value := getattr(each, quantity)) is not None]
        return statistics.median(values) if values else None


def lengths_in_words(params: Mapping[str, Any]) -> str:
    prompt, new, beams, phase = (params.get(key) for key in LENGTHS)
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
    setting: str = ""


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
    positive += [row.estimate_bytes.get("total", 0)] if row.estimate_bytes is not None else []
    if min(positive) <= 0:
        raise ValueError(f"row {row.id} has a size, latency or ratio of zero or less")


_hints = functools.cache(typing.get_type_hints)
_parts = functools.cache(lambda kind: (typing.get_origin(kind), typing.get_args(kind)))


def _parse(kind: Any, value: Any, where: str) -> Any:
    """Builds `kind` from JSON. Fields that this version does not know are passed over."""
    if kind is Any or (type(value) is kind and kind is not float):
        return value
    origin, arguments = _parts(kind)
    if origin is types.UnionType:
        return None if value is None else _parse(arguments[0], value, where)
    if origin is Literal and value in arguments:
        return value
    if origin is list and isinstance(value, list):
        # Nearly all of a file is samples, which are checked here without a call for each.
        if arguments[0] is float and set(map(type, value)) == {float} and math.isfinite(sum(value)):
            return value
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
    raise ValueError(f"{where[1:]} cannot be {str(value)[:40]!r}")
