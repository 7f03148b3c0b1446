"""Decides whether a row is sound, not sound or not checked, and which rows win."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from photofinish.results.schema import (
    KL,
    METRIC_LIMITS,
    Final,
    Interval,
    Limits,
    Quality,
    Row,
    Score,
)

State = Literal["sound", "not sound", "not checked"]

# Rounds cannot see a steady difference between processes, so rows this near meet in a final.
CLOSE = 1.10
ROUNDING = 1e-9
STAND_INS = (
    "random tensors",
    "random tokens",
    "crops of two sample photographs",
    "generated reviews",
    "a built-in sample text",
)
# Each field of `Limits` applies to the figure that is named here.
FIGURE_NAMES = {
    "max_perplexity_rise": "perplexity",
    "max_kl": "KL divergence",
    "min_cosine": "cosine similarity",
    "max_output_error": "output error",
    "max_f1_drop": "F1",
    "max_metric_drop": "metric score",
    "min_agreement": "agreement",
}
NEARNESS_LIMITS = {"min_cosine", "max_output_error", "min_agreement"}


def state_of(row: Row, limits: Limits) -> State:
    if why_unsound(row, limits):
        return "not sound"
    return "not checked" if why_unchecked(row, limits) else "sound"


def why_unsound(row: Row, limits: Limits) -> str | None:
    """Says why the row cannot win. A row that can win is either sound or not checked."""
    if row.status != "ok":
        return row.reason or row.status
    quality = row.quality or Quality(examples=0)
    scored = _has_scores(quality) and not row.random_weights
    if row.pruning:
        # The output check compares a pruned row with the pruned model, so it cannot show the cost.
        if not scored:
            return "without trained weights, nothing shows what pruning has cost"
        if quality.unchecked and not _metric_decides(quality):
            return "without labels, nothing shows what pruning has cost this model"
    fault = next(filter(None, _faults(quality, limits, scored)), None)
    if needs_real_data(row, limits):
        return f"{fault}; stand-in data cannot settle its quality, but real data could"
    return fault


def needs_real_data(row: Row, limits: Limits) -> bool:
    """Tells whether only the default agreement limit, on stand-in data, keeps the row from winning.

    Stand-in examples are more ambiguous than real ones, so even a good row flips many of them.
    """
    return row.dataset in STAND_INS and fails_only_agreement(row, limits)


def fails_only_agreement(row: Row, limits: Limits) -> bool:
    """Tells whether the default agreement limit is all that keeps the row from winning."""
    quality = row.quality
    if row.status != "ok" or quality is None or row.random_weights:
        return False
    if "min_agreement" in limits.typed or not any(_faults(quality, limits, scored=True)):
        return False
    return not any(_faults(quality, replace(limits, min_agreement=0), scored=True))


def why_unchecked(row: Row, limits: Limits) -> str | None:
    """Says why a row that can win is not known to be sound, as a clause with no full stop.

    The result is None for a row that is sound, and for one that is not sound.
    """
    if why_unsound(row, limits):
        return None
    quality, figures = row.quality, figures_of(row)
    if row.is_estimate:
        return "it was estimated, and did not run"
    if row.kind.exact:
        return None
    if row.from_older_log:
        return "it comes from an older log, which photofinish did not measure"
    if row.random_weights:
        return "the weights are random"
    if quality and quality.unchecked:
        return quality.unchecked.rstrip(".")
    if quality and quality.losses:
        return "a few training steps cannot show how a run converges"
    if row.dataset in STAND_INS:
        return f"it ran on stand-in data ({row.dataset})"
    if quality is None or not _has_scores(quality):
        return "its outputs were not scored"
    for name in FIGURE_NAMES:
        if name in limits.typed and name not in figures:
            return f"it has no {FIGURE_NAMES[name]} for {flag_of(name)} to apply to"
    nearness_decides = quality.cosine is not None or NEARNESS_LIMITS.intersection(limits.typed)
    if quality.beats_chance is False and not nearness_decides:
        return "the baseline does not clearly beat guessing on these labels"
    return None


def flag_of(limit: str) -> str:
    return f"--{limit.replace('_', '-')}"


def figures_of(row: Row) -> dict[str, float]:
    """Returns every figure of the row that a limit can apply to, by the limit's name."""
    if (quality := row.quality) is None:
        return {}
    figures = _nearness_figures(quality)
    for name, score in quality.scores.items():
        if score.change:
            figures |= dict.fromkeys(_limit_names(name, quality), score.loss(score.change.value))
    return figures


def metric_limit(name: str, quality: Quality, limits: Limits) -> float:
    """Returns how much the metric `name` may worsen.

    `max_metric_drop` replaces the default of the metric that decides. If the user also typed that
    metric's own limit, both apply.
    """
    own = METRIC_LIMITS.get(name)
    limit: float = getattr(limits, own) if own else quality.scores[name].limit
    if limits.max_metric_drop is None or name != quality.deciding_name:
        return limit
    return min(limit, limits.max_metric_drop) if own in limits.typed else limits.max_metric_drop


def loss_text(score: Score, loss: float) -> str:
    return f"{loss:.1%}" if score.relative else f"{loss:.4f}"


def limit_text(score: Score, limit: float) -> str:
    return f"{limit * 100:g}%" if score.relative else f"{limit:g}"


def _limit_names(metric: str, quality: Quality) -> list[str]:
    """Returns the fields of `Limits` that apply to a metric."""
    names = [METRIC_LIMITS[metric]] if metric in METRIC_LIMITS else []
    return [*names, "max_metric_drop"] if metric == quality.deciding_name else names


def _faults(quality: Quality, limits: Limits, scored: bool) -> Iterator[str | None]:
    """Tests each limit that applies. Typed limits always do, and defaults if the row is scored."""
    figures = _default_nearness_figures(quality) if scored else {}
    figures |= {name: v for name, v in _nearness_figures(quality).items() if name in limits.typed}

    def nearness_fault(name: str) -> str | None:
        return _fault(name, figures[name], getattr(limits, name)) if name in figures else None

    yield nearness_fault("min_cosine")
    yield nearness_fault("max_output_error")
    for name, score in quality.scores.items():
        typed = any(each in limits.typed for each in _limit_names(name, quality))
        if typed or (scored and name in (quality.deciding_name, KL)):
            yield _metric_fault(score, metric_limit(name, quality, limits))
    yield nearness_fault("min_agreement")


def _nearness_figures(quality: Quality) -> dict[str, float]:
    """Returns the figures that compare the row's outputs with the baseline's, without labels."""
    cosines = (quality.cosine, quality.least_cosine, quality.further_cosine)
    errors = (quality.output_error, quality.further_error)
    figures = {
        "min_cosine": min((each for each in cosines if each is not None), default=None),
        "max_output_error": max((each for each in errors if each is not None), default=None),
        "min_agreement": quality.agreement,
    }
    return {name: value for name, value in figures.items() if value is not None}


def _default_nearness_figures(quality: Quality) -> dict[str, float]:
    """Returns the nearness figures that decide even if the user typed no limit."""
    if quality.unchecked:
        return {}
    figures: dict[str, float | None]
    if quality.cosine is not None:
        every = _nearness_figures(quality)
        figures = {name: every.get(name) for name in ("min_cosine", "max_output_error")}
    else:
        figures = {"min_cosine": quality.further_cosine, "max_output_error": quality.further_error}
        if not _metric_decides(quality):
            figures["min_agreement"] = quality.agreement
    return {name: value for name, value in figures.items() if value is not None}


def _fault(name: str, value: float, limit: float) -> str | None:
    excess = limit - value if name.startswith("min_") else value - limit
    if excess <= ROUNDING:
        return None
    return {
        "min_cosine": f"has a cosine similarity of {value:.4f} with the baseline, "
        f"and {limit:g} is needed",
        "max_output_error": f"has an output error of {value:g}, and the limit is {limit:g}",
        "min_agreement": f"agrees with the baseline on {value:.1%} of predictions, "
        f"and {limit * 100:g}% is needed",
    }[name]


def _metric_fault(score: Score, limit: float) -> str | None:
    if score.change is None or (loss := score.loss(score.change.value)) - limit <= ROUNDING:
        return None
    amount, title = loss_text(score, loss), score.title
    worse = (
        f"loses {amount} of {title}" if score.higher_is_better else f"raises {title} by {amount}"
    )
    return f"{worse}, and the limit is {limit_text(score, limit)}"


def _metric_decides(quality: Quality) -> bool:
    return bool((score := quality.deciding) and score.change)


def _has_scores(quality: Quality) -> bool:
    return _metric_decides(quality) or quality.agreement is not None or quality.cosine is not None


def leaders(group: Sequence[Row], finals: Sequence[Final], limits: Limits) -> list[Row]:
    """Returns the fastest row that can win among rows with one baseline, then its near ties."""
    timed = (row for row in group if row.latency_ms and not row.is_ceiling)
    eligible = [row for row in timed if not why_unsound(row, limits)]
    ids = {row.id for row in eligible}
    held = [final for final in finals if {final.first, final.second} <= ids]
    beaten = {each for f in held if f.winner for each in (f.first, f.second) if each != f.winner}
    speeds = _speeds(eligible)
    unbeaten = [row for row in eligible if row.id not in beaten] or eligible
    ranked = sorted(unbeaten, key=lambda row: -speeds[row.id].value)
    if not ranked:
        return []
    ranked = [row for row in _graphs_by_time(ranked) if ranked[0].id not in row.slower_than]
    # A noisy baseline can put speed-ups in the wrong order, so plain speeds count as well.
    views = (speeds, _rates(eligible))
    return [row for row in ranked if any(_near(v[row.id], v[ranked[0].id]) for v in views)]


def holds_as_much(row: Row, best: Row) -> bool:
    """Tells whether a row's capacity is too close to the best one's to call."""
    return bool(row.capacity and best.capacity and _near(row.capacity, best.capacity))


def _graphs_by_time(ranked: Sequence[Row]) -> list[Row]:
    """Orders the rows that replay CUDA graphs by their own times, and drops the clearly slow ones.

    A busy host slows an eager baseline but not a graph, which distorts the graphs' speed-ups.
    """
    rates = _rates([row for row in ranked if row.replays_graph])
    by_time = sorted((row for row in ranked if row.id in rates), key=lambda r: -rates[r.id].value)
    slow = {row.id for row in by_time if not _near(rates[row.id], rates[by_time[0].id])}
    in_order = iter(by_time)
    ordered = (next(in_order) if row.id in rates else row for row in ranked)
    return [row for row in ordered if row.id not in slow]


def _near(speed: Interval, best: Interval) -> bool:
    return speed.value * CLOSE >= best.value or speed.high >= best.low


def _speeds(rows: Sequence[Row]) -> dict[str, Interval]:
    """Returns the speed-ups, which drift cannot affect, or plain speeds if a row has none."""
    if all(row.speedup for row in rows):
        return {row.id: row.speedup for row in rows if row.speedup}
    return _rates(rows)


def _rates(rows: Sequence[Row]) -> dict[str, Interval]:
    return {row.id: _rate(row, row.latency_ms.median) for row in rows if row.latency_ms}


def _rate(row: Row, median_ms: float) -> Interval:
    rate = row.samples / median_ms if row.requests_per_s is None else row.requests_per_s
    return row.capacity or Interval(value=rate, low=rate, high=rate)
