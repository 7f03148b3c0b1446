"""The result format, as frozen dataclasses. `docs/results.md` describes each field."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from photofinish.errors import InputError
from photofinish.results.older_logs import from_older_log, is_older_log

FORMAT = 1
MB = 2**20
MAX_FILE_MB = 512
# These keys of `params` hold a language model's lengths, a training recipe and its ranks.
LENGTHS = ("prompt_tokens", "new_tokens", "beams", "phase")
RECIPE = ("precision", "compile", "graphs", "fused", "channels_last", "checkpointing", "workers")
SPREAD = ("strategy", "world_size")
# These are the keys of `Row.phases_ms` and of `Row.estimate_bytes`.
PHASES = ("data", "transfer", "forward", "backward", "optimizer")
CATEGORIES = (
    *("parameters", "buffers", "gradients", "activations"),
    *("temporaries", "optimizer", "kv_cache", "other"),
)
Bound = Literal[
    "input", "launch", "compute", "bandwidth", "optimizer", "capacity", "throttled", "communication"
]
Status = Literal["ok", "wrong", "unavailable", "failed", "oom", "timeout"]
# These bounds are checked on reading, so that reports can divide and take logarithms safely.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Size = Annotated[int, msgspec.Meta(ge=1, le=2**32)]
Amount = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
Positive = Annotated[float, msgspec.Meta(ge=1e-30, le=1e30)]
Samples = Annotated[list[Positive], msgspec.Meta(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class Machine:
    cpu: str
    cpu_features: list[str] = field(default_factory=list)
    cores: Count | None = None
    gpu: str | None = None
    gpu_memory_mb: Count | None = None
    system: str | None = None
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a row may lose and still be sound. `typed` names the limits that the user gave.

    `max_metric_drop` replaces the default limit of whichever metric decides.
    """

    max_f1_drop: Amount = 0.01
    min_agreement: Amount = 0.99
    min_cosine: Amount = 0.99
    max_output_error: Amount = 0.1
    max_perplexity_rise: Amount = 0.02
    max_kl: Amount = 0.02
    max_metric_drop: Amount | None = None
    typed: tuple[str, ...] = ()

    def with_options(self, options: Mapping[str, Any]) -> Limits:
        """Replaces each limit that the options give, and records that it was typed."""
        names = (each.name for each in fields(self))
        given = {name: options[name] for name in names if options.get(name) is not None}
        return replace(self, **given, typed=tuple(sorted({*self.typed, *given})))

    @property
    def typed_values(self) -> dict[str, float] | None:
        return {name: value for name, value in vars(self).items() if name in self.typed} or None


@dataclass(frozen=True, kw_only=True)
class Interval:
    """An estimate with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Latency:
    median: Positive
    p95: Amount | None = None
    p99: Amount | None = None
    rounds: list[Samples] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Speedup(Interval):
    value: Positive
    low: Positive
    high: Positive
    round_ratios: list[Amount] = field(default_factory=list)
    paired: bool = True
    baseline_ms: Amount | None = None


@dataclass(frozen=True, kw_only=True)
class Memory:
    max_allocated: Amount | None = None
    process_peak: Amount | None = None
    idle: Amount | None = None
    kv_cache: Amount | None = None


@dataclass(frozen=True, kw_only=True)
class Score:
    """A metric's value for one row, and its paired `change` from the baseline's value.

    The change is the row's value minus the baseline's. If the score is `relative`, the change and
    the default `limit` are shares of the baseline's value. The title, direction and limit are
    stored with the score, so that a report needs no plug-in.
    """

    value: float
    change: Interval | None = None
    title: str = ""
    higher_is_better: bool = True
    limit: Amount = 0.01
    relative: bool = False

    def loss(self, change: float) -> float:
        """Returns how much worse a change makes the score. A gain is a negative loss."""
        return -change if self.higher_is_better else change


# A language model's KL divergence from its baseline is limited beside the metric that decides.
KL = "next_token_kl"
# Each of these metrics has its own field of `Limits`.
METRIC_LIMITS = {"perplexity": "max_perplexity_rise", "f1": "max_f1_drop", KL: "max_kl"}


def perplexity_score(value: float, ratio: Interval | None) -> Score:
    change = ratio and Interval(value=ratio.value - 1, low=ratio.low - 1, high=ratio.high - 1)
    return Score(
        value=value,
        change=change,
        title="perplexity",
        higher_is_better=False,
        limit=Limits.max_perplexity_rise,
        relative=True,
    )


@dataclass(frozen=True, kw_only=True)
class Quality:
    """How near a row's answers stay to the reference's.

    `metrics` holds each metric's score by name, and `metric` names the one that decides. F1 and
    perplexity are also stored in fields of their own, which are all that older files have. Read
    `scores` and `deciding`, which cover both kinds of file.

    `cosine` is set only where it decides, and `least_cosine` wherever it was measured. The
    `further_` figures cover the outputs that no built-in metric reads. `unchecked` says why
    nearness to the baseline shows nothing, as for a model that draws random numbers.

    `estimated_loss` is the F1 that a classifier loses if the baseline's probabilities are right.
    It is set only on real data without labels, and no limit applies to it.
    """

    examples: Count
    accuracy: Amount | None = None
    f1: Amount | None = None
    agreement: Amount | None = None
    f1_change: Interval | None = None
    output_error: float | None = None
    cosine: Amount | None = None
    beats_chance: bool | None = None
    perplexity: float | None = None
    perplexity_ratio: Interval | None = None
    same_tokens: Amount | None = None
    losses: list[float | None] = field(default_factory=list)
    least_cosine: Amount | None = None
    further_error: float | None = None
    further_cosine: Amount | None = None
    unchecked: str | None = None
    metrics: dict[str, Score] = field(default_factory=dict)
    metric: str | None = None
    estimated_loss: Interval | None = None

    @property
    def scores(self) -> dict[str, Score]:
        """Every metric's score by name, including those that only an older field holds."""
        found = {}
        if self.perplexity is not None:
            found["perplexity"] = perplexity_score(self.perplexity, self.perplexity_ratio)
        if self.f1 is not None:
            found["f1"] = Score(value=self.f1, change=self.f1_change, title="F1")
        for name, score in self.metrics.items():
            found[name] = score if score.title else replace(score, title=name)
        return found

    @property
    def deciding_name(self) -> str | None:
        """The name of the metric that decides. An older file has at most one metric."""
        return self.metric or next(iter(self.scores), None)

    @property
    def deciding(self) -> Score | None:
        """The score of the metric that decides, if the row has one."""
        return self.scores.get(self.deciding_name or "")

    def decided_by(self, name: str, score: Score) -> Quality:
        """Adds a metric's score, and makes that metric the one that decides."""
        return replace(self, metrics=self.metrics | {name: score}, metric=name)


@dataclass(frozen=True, kw_only=True)
class Sketch:
    """A count sketch of one output on the first `examples`: a few sums that preserve distances.

    Values as large as `cutoff` are masks, and count as zero. `scale` is the distance between
    two sketches at which the output error is 1, and `noise` the error that the same model may
    show against itself.
    """

    examples: Size
    scale: Positive
    cutoff: float | None = None
    noise: Amount = 0
    sums: list[float]


@dataclass(frozen=True, kw_only=True)
class Sample:
    """The `tokens` that a timed call generated for its first few prompts.

    With a tokenizer, `prompt` and `text` have the first of those prompts and its continuation.
    """

    tokens: list[list[Count]]
    prompt: str | None = None
    text: str | None = None


@dataclass(frozen=True, kw_only=True)
class Ceilings:
    """The device's measured limits, and the shares of them that decode and prefill reach."""

    bandwidth_gb_s: Amount
    tflops: Amount | None = None
    decode_share: Amount | None = None
    prefill_share: Amount | None = None


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The details of a row's `estimate_bytes`, and the times of its step.

    `guessed` says why all of them are only a guess, and `learned_guessed` why `learned_ms` is.
    """

    reserved_bytes: Count | None = None
    modules: dict[str, dict[str, Count]] = field(default_factory=dict)
    attention: list[str] = field(default_factory=list)
    guessed: str | None = None
    gpu: str | None = None
    capacity_bytes: Count | None = None
    fits: bool | None = None
    largest_batch: Count | None = None
    roofline_ms: Amount | None = None
    operators_ms: Amount | None = None
    timed_on: str | None = None
    learned_ms: Amount | None = None
    learned_low_ms: Amount | None = None
    learned_high_ms: Amount | None = None
    learned_from: str | None = None
    learned_guessed: str | None = None


@dataclass(frozen=True, kw_only=True)
class Work:
    """The work of an eager step, the device's measured ceilings, and the times that they allow."""

    flops: Count
    bytes: Count
    operators: Count
    tflops: Amount | None = None
    bandwidth_gb_s: Amount
    compute_ms: Amount
    memory_ms: Amount


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A GPU's state at one moment. `throttle` names what holds its clock down."""

    time_s: Amount
    utilization: Amount | None = None
    power_w: Amount | None = None
    temperature_c: Amount | None = None
    clock_mhz: Amount | None = None
    top_clock_mhz: Amount | None = None
    memory_clock_mhz: Amount | None = None
    throttle: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Advice:
    """A remedy that was tried, with its `gain` in throughput or the reason why it is of no use."""

    action: str
    backend: str
    batch_size: Size
    throughput: Amount | None = None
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
    alone_ms: Amount
    memory_mb: Memory


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """How a row scales over its ranks.

    `efficiency` is a rank's throughput divided by that of the same variant in a single process.
    """

    efficiency: Interval | None = None
    exposed_ms: Amount
    exposed_share: Interval
    slowest_rank: Count
    ranks: list[Rank]


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The latencies of open-loop traffic at one rate, and whether their p99 `met` the limit.

    An `overloaded` trial had a growing queue, so its latencies are lower bounds. The last two
    fields are the share of the time in which the load generator worked, and the p99 of its delays.
    """

    rate: Positive
    requests: Count
    median_ms: Positive
    p95_ms: Positive
    p99_ms: Positive
    mean_wait_ms: Amount | None = None
    met: bool
    overloaded: bool = False
    generator_busy_share: Amount = 0
    generator_lag_ms: Amount = 0


@dataclass(frozen=True, kw_only=True)
class Capacity(Interval):
    """The highest rate that was held, in requests a second, and the `trial` that held it."""

    value: Positive
    low: Positive
    high: Positive
    trial: Trial


def limit_in_words(params: Mapping[str, Any]) -> str:
    model_only = ", the model alone" if params.get("processing") == "outside" else ""
    return f"capacity at a p99 of {_number(params.get('max_p99_ms'))} ms{model_only}"


def serving_in_words(row: Row) -> str:
    instances, threads = (_count_or_one(row.params.get(key)) for key in ("instances", "threads"))
    words = f"{instances} instance{'s' * (instances > 1)}"
    if row.device == "cpu":
        words += f" of {threads} thread{'s' * (threads > 1)}"
    if row.batch_size == 1:
        return f"{words}, no batching"
    wait = f"waiting {_number(ms)} ms" if (ms := row.params.get("max_wait_ms")) else "no wait"
    return f"{words}, batches of up to {row.batch_size}, {wait}"


def _number(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def lengths_in_words(params: Mapping[str, Any]) -> str:
    prompt, new, beams, phase = (params.get(key) for key in LENGTHS)
    words = [f"{prompt} prompt + {new} new tokens"]
    match params.get("prompts"):
        case {"name": name, "min": shortest}:
            words = [f"{name}, {shortest} to {words[0]}"]
        case {"name": name}:
            words = [f"the prompts of {name} + {new} new tokens"]
    if beams not in (None, 1):
        words.append(f"{beams} beams")
    if phase not in (None, "both"):
        words.append(f"{phase} alone")
    return ", ".join(words)


@dataclass(frozen=True, kw_only=True)
class RowKind:
    """What the rows of a scenario mean, as far as the format has to know.

    `setting` words the `params` that put a model's rows into separate sections. The figures of
    `estimated` rows are all predicted. The outputs of `exact` rows are compared byte for byte, so
    those rows have no quality to lose. `group` words what sets a row's group apart. The settings
    of `searched` rows were chosen by a search, so another run may have other rows.
    """

    setting: Callable[[Mapping[str, Any]], str]
    group: Callable[[Row], str] = lambda row: f"batch {row.batch_size}"
    estimated: bool = False
    exact: bool = False
    searched: bool = False


# A scenario need not be listed here. Its rows then form one section under the scenario's name.
ROW_KINDS = {
    "inference": RowKind(setting=lambda _: ""),
    "generation": RowKind(
        setting=lambda params: lengths_in_words(params) if "prompt_tokens" in params else ""
    ),
    "training": RowKind(setting=lambda _: "training"),
    "copyout": RowKind(setting=lambda _: "copy-out", exact=True),
    "capacity": RowKind(setting=limit_in_words, group=serving_in_words, searched=True),
    "estimate": RowKind(setting=lambda params: f"{params.get('of')}, estimated", estimated=True),
}


@dataclass(frozen=True, kw_only=True)
class Row:
    """One variant of a model, on one device and at one batch size.

    `params` holds what was asked for, and `ran` what was observed. Scenarios and backends may put
    any JSON values into them. Every key that can decide a winner is read through a property.

    `slower_than` holds the ids of the rows that were clearly faster in the same rounds.
    A row that is `left_out` did not fit in the time budget, and has the status `timeout`.
    `scored_at_batch_size` is set if the row gave the same outputs as its variant did at that batch
    size, on the batches that were compared, and so took its quality from there. A row that is
    `based_on` another runs that row's export, and has its quality.
    """

    id: str
    baseline_id: str
    machine: str
    node: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    scenario: str
    model: str
    backend: str
    device: str
    batch_size: Size
    status: Status
    reason: str | None = None
    left_out: bool = False
    latency_ms: Latency | None = None
    throughput: Amount | None = None
    speedup: Speedup | None = None
    slower_than: list[str] = field(default_factory=list)
    memory_mb: Memory | None = None
    quality: Quality | None = None
    scored_at_batch_size: Size | None = None
    build_s: Amount | None = None
    build_cached: bool | None = None
    artifact_mb: Amount | None = None
    load_s: Amount | None = None
    first_call_ms: Amount | None = None
    energy_j: Amount | None = None
    ttft_ms: Amount | None = None
    prefill_ms: Latency | None = None
    prefill_tokens_per_s: Amount | None = None
    token_ms: Latency | None = None
    decode_tokens_per_s: Amount | None = None
    decode_speedup: Speedup | None = None
    joules_per_token: Amount | None = None
    sample: Sample | None = None
    ceilings: Ceilings | None = None
    phases_ms: dict[str, Amount] | None = None
    tokens_per_s: Amount | None = None
    epoch_s: Amount | None = None
    scaling: Scaling | None = None
    based_on: str | None = None
    requests_per_s: Amount | None = None
    capacity: Capacity | None = None
    trials: list[Trial] = field(default_factory=list)
    bytes: Count | None = None
    gb_per_s: Amount | None = None
    share_of_copy: Amount | None = None
    gpu_ms: Amount | None = None
    cpu_ms: Amount | None = None
    parameters: Count | None = None
    estimate_bytes: dict[str, Count] | None = None
    estimate: Estimate | None = None
    work: Work | None = None
    mfu: Amount | None = None
    telemetry: list[Reading] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    warmup_calls: Count | None = None
    waited_share: Amount | None = None
    yardstick_ms: list[Positive] = field(default_factory=list)
    request: str | None = None
    ran: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    outputs: list[Sketch] = field(default_factory=list)
    reference: list[Sketch] = field(default_factory=list)

    @property
    def is_baseline(self) -> bool:
        return self.id == self.baseline_id

    @property
    def kind(self) -> RowKind:
        return ROW_KINDS.get(self.scenario) or RowKind(setting=lambda _: self.scenario)

    @property
    def is_estimate(self) -> bool:
        """Whether all of the row's figures are predicted, and none is measured."""
        return self.kind.estimated

    @property
    def random_weights(self) -> bool:
        """`params["random_weights"]`: the model is untrained, so its scores show nothing."""
        return bool(self.params.get("random_weights"))

    @property
    def pruning(self) -> str | None:
        """`params["pruning"]`: how the model was pruned, in words. Only scores show the cost."""
        return str(pruning) if (pruning := self.params.get("pruning")) else None

    @property
    def dataset(self) -> str | None:
        """`params["dataset"]`: the name of the data. Stand-in data leaves a row not checked."""
        return str(dataset) if (dataset := self.params.get("dataset")) else None

    @property
    def from_older_log(self) -> bool:
        """`params["older_log"]`: the row was read from a log that photofinish did not write."""
        return bool(self.params.get("older_log"))

    @property
    def processes(self) -> int:
        """`params["world_size"]`: the number of ranks, if a measured row has a `strategy`."""
        distributed = "strategy" in self.params and not self.is_estimate
        return _count_or_one(self.params.get("world_size")) if distributed else 1

    @property
    def units_per_sample(self) -> int:
        """`params["new_tokens"]`: how many priced units a sample yields, which is usually 1."""
        return _count_or_one(self.params.get("new_tokens"))

    @property
    def is_ceiling(self) -> bool:
        """`ran["ceiling"]`: the row only shows what the hardware allows, and cannot win."""
        return bool(self.ran.get("ceiling"))

    @property
    def replays_graph(self) -> bool:
        """`ran["cuda_graph"]`: the row runs at the GPU's pace, however slow the host is."""
        return bool(self.ran.get("cuda_graph"))

    @property
    def name(self) -> str:
        """The variant's name, and whatever distinguishes the row from others of that variant."""
        if self.is_estimate:
            return ", ".join(filter(None, [self.backend, str(self.params.get("case") or "")]))
        return f"{self.backend} pruned {self.pruning}" if self.pruning else self.backend

    @property
    def group_label(self) -> str:
        """The batch size or layout that names the row's group within a section and device."""
        return str(self.params.get("layout") or self.kind.group(self))

    @property
    def setting(self) -> str:
        """The words that name the row's section among those of its model, if it needs any."""
        return self.kind.setting(self.params)

    @property
    def samples(self) -> int:
        """The number of samples in one call, summed over ranks."""
        return self.batch_size * self.processes

    def per_batch(self, rounds_ms: list[list[float]]) -> list[list[float]]:
        """Converts times per call to times per batch, since each rank takes a batch in a call."""
        count = self.processes
        return [[sample / count for sample in each] for each in rounds_ms]

    @property
    def settled_telemetry(self) -> list[Reading]:
        """The later half of the telemetry, since the driver's figures lag behind."""
        return self.telemetry[len(self.telemetry) // 2 :]

    def typical(self, quantity: str) -> float | None:
        """Returns the median of one field of `Reading` over the settled telemetry."""
        values = [
            value
            for each in self.settled_telemetry
            if (value := getattr(each, quantity)) is not None
        ]
        return statistics.median(values) if values else None


def _count_or_one(value: Any) -> int:
    return value if type(value) is int and 0 < value < 2**32 else 1


@dataclass(frozen=True, kw_only=True)
class Final(Interval):
    """A tie-break between two rows, timed in several fresh pairs of workers.

    The interval is on the speed of `first` divided by that of `second`.
    """

    first: str
    second: str
    pair_ratios: list[Amount]
    winner: str | None


@dataclass(frozen=True, kw_only=True)
class Probe:
    batch_size: Size
    throughput: Amount
    process_peak: Amount | None = None


@dataclass(frozen=True, kw_only=True)
class Search:
    """The baseline's runs at growing batch sizes. `limit` says why they ended at `largest`."""

    model: str
    device: str
    probes: list[Probe]
    knee: Count
    largest: Count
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
    """Reads a result file or an older log, and ignores fields that this version does not know."""
    if (size_mb := path.stat().st_size / MB) > MAX_FILE_MB:
        raise InputError(
            f"{path} has {size_mb:,.0f} MB, and a result file may have {MAX_FILE_MB}; "
            "give each model of a sweep its own `out`"
        )
    try:
        document = _document(path.read_bytes())
        found = document.get("format") if isinstance(document, dict) else None
        if isinstance(found, int) and found > FORMAT:
            raise InputError(
                f"{path} has result format {found}, and this photofinish reads up to {FORMAT}; "
                "upgrade photofinish"
            )
        if is_older_log(document):
            document = from_older_log(document, scenario="inference")
        elif found != FORMAT:
            raise ValueError('it has no "format" number')
        results = msgspec.convert(document, Results)
        for row in results.rows:
            _check_row(row, results)
    except (ValueError, OverflowError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(
            f"{path} is not a photofinish result file ({error}); "
            "give a JSON file that `photofinish run` wrote"
        ) from error
    return results


def _document(content: bytes) -> Any:
    try:
        return msgspec.json.decode(content)
    except msgspec.DecodeError:
        # `json` is five times slower, but it accepts an older log's NaN, and a file name that
        # is not Unicode.
        return json.loads(content, parse_float=_finite, parse_constant=_finite)


def _finite(text: str) -> float | str:
    return value if math.isfinite(value := float(text)) else text


def _check_row(row: Row, results: Results) -> None:
    if row.machine not in results.machines:
        raise ValueError(f"row {row.id} names the unknown machine {row.machine}")
    for score in row.quality.scores.values() if row.quality else ():
        if score.relative and score.change and min(vars(score.change).values()) <= -1:
            raise ValueError(f"row {row.id} has a {score.title} ratio of zero or less")
    if row.estimate_bytes is not None and not row.estimate_bytes.get("total"):
        raise ValueError(f"row {row.id} has an estimate with no total")
