"""Whether a row is sound, not sound or not checked, and which rows win."""

from collections.abc import Sequence
from typing import Literal

from photofinish.results.schema import Final, Interval, Limits, Quality, Row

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
# What each limit applies to, in words.
FIGURE_NAMES = {
    "max_perplexity_rise": "perplexity",
    "min_cosine": "cosine similarity",
    "max_output_error": "output error",
    "max_f1_drop": "F1",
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
    scored = _has_scores(quality) and not row.params.get("random_weights")
    if row.params.get("pruning"):
        # The output check held it against the pruned model, so it says nothing of the pruning.
        if not scored:
            return "without trained weights, nothing shows what pruning has cost"
        if quality.unchecked and quality.f1_change is None:
            return "without labels, nothing shows what pruning has cost this model"
    figures = _default_figures(quality) if scored else {}
    figures |= {name: value for name, value in figures_of(row).items() if name in limits.typed}
    faults = (
        _fault(name, figures[name], getattr(limits, name))
        for name in FIGURE_NAMES
        if name in figures
    )
    return next(filter(None, faults), None)


def why_unchecked(row: Row, limits: Limits) -> str | None:
    """Says why a row that can win is not known to be sound, as a clause with no full stop.

    The result is None for a row that is sound, and for one that is not sound.
    """
    if why_unsound(row, limits):
        return None
    params, quality, figures = row.params, row.quality, figures_of(row)
    if row.estimates:
        return "it was estimated, and did not run"
    if row.bytes is not None:
        # A copy has no quality to lose: the output check compares every byte.
        return None
    if params.get("older_log"):
        return "it comes from an older log, which photofinish did not measure"
    if params.get("random_weights"):
        return "the weights are random"
    if quality and quality.unchecked:
        return quality.unchecked.rstrip(".")
    if quality and quality.losses:
        return "a few training steps cannot show how a run converges"
    if params.get("dataset") in STAND_INS:
        return f"it ran on stand-in data ({params['dataset']})"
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
    return _all_figures(row.quality) if row.quality else {}


def _all_figures(quality: Quality) -> dict[str, float]:
    rise, change = quality.perplexity_ratio, quality.f1_change
    cosines = (quality.cosine, quality.least_cosine, quality.further_cosine)
    errors = (quality.output_error, quality.further_error)
    figures = {
        "max_perplexity_rise": rise.value - 1 if rise else None,
        "min_cosine": min((each for each in cosines if each is not None), default=None),
        "max_output_error": max((each for each in errors if each is not None), default=None),
        "max_f1_drop": -change.value if change else None,
        "min_agreement": quality.agreement,
    }
    return {name: value for name, value in figures.items() if value is not None}


def _default_figures(quality: Quality) -> dict[str, float]:
    """Returns the figures that decide even if the user typed no limit."""
    every = _all_figures(quality)
    if quality.perplexity_ratio:
        return {"max_perplexity_rise": every["max_perplexity_rise"]}
    figures = {"max_f1_drop": every.get("max_f1_drop")}
    if not quality.unchecked:
        if quality.cosine is not None:
            figures |= {name: every.get(name) for name in ("min_cosine", "max_output_error")}
        else:
            figures["min_cosine"] = quality.further_cosine
            figures["max_output_error"] = quality.further_error
            if quality.f1_change is None:
                figures["min_agreement"] = quality.agreement
    return {name: value for name, value in figures.items() if value is not None}


def _fault(name: str, value: float, limit: float) -> str | None:
    excess = limit - value if name.startswith("min_") else value - limit
    if excess <= ROUNDING:
        return None
    return {
        "max_perplexity_rise": f"raises perplexity by {value:.1%}, "
        f"and the limit is {limit * 100:g}%",
        "min_cosine": f"has a cosine similarity of {value:.4f} with the baseline, "
        f"and {limit:g} is needed",
        "max_output_error": f"has an output error of {value:g}, and the limit is {limit:g}",
        "max_f1_drop": f"loses {value:.4f} of F1, and the limit is {limit:g}",
        "min_agreement": f"agrees with the baseline on {value:.1%} of predictions, "
        f"and {limit * 100:g}% is needed",
    }[name]


def _has_scores(quality: Quality) -> bool:
    scores = (quality.f1_change, quality.agreement, quality.cosine, quality.perplexity_ratio)
    return any(each is not None for each in scores)


def leaders(group: Sequence[Row], finals: Sequence[Final], limits: Limits) -> list[Row]:
    """Returns the fastest row that can win among rows with one baseline, then its near ties."""
    racing = (row for row in group if row.latency_ms and not row.ran.get("ceiling"))
    eligible = [row for row in racing if not why_unsound(row, limits)]
    ids = {row.id for row in eligible}
    held = [final for final in finals if {final.first, final.second} <= ids]
    beaten = {each for f in held if f.winner for each in (f.first, f.second) if each != f.winner}
    speeds = _speeds(eligible)
    unbeaten = [row for row in eligible if row.id not in beaten] or eligible
    ranked = sorted(unbeaten, key=lambda row: -speeds[row.id].value)
    if not ranked:
        return []
    ranked = _graphs_by_time(ranked)
    # A noisy baseline can put speed-ups in the wrong order, so plain speeds count as well.
    views = (speeds, _rates(eligible))
    return [row for row in ranked if any(_near(v[row.id], v[ranked[0].id]) for v in views)]


def is_replayed(row: Row) -> bool:
    """A CUDA graph runs at the GPU's pace, whatever the host does to an eager baseline."""
    return bool(row.ran.get("cuda_graph"))


def _graphs_by_time(ranked: Sequence[Row]) -> list[Row]:
    """Replayed rows change places so that their own times order them, and the clearly slow go."""
    rates = _rates([row for row in ranked if is_replayed(row)])
    by_time = sorted((row for row in ranked if row.id in rates), key=lambda r: -rates[r.id].value)
    slow = {row.id for row in by_time if not _near(rates[row.id], rates[by_time[0].id])}
    places = iter(by_time)
    ordered = (next(places) if row.id in rates else row for row in ranked)
    return [row for row in ordered if row.id not in slow]


def _near(speed: Interval, best: Interval) -> bool:
    return speed.value * CLOSE >= best.value or speed.high >= best.low


def _speeds(rows: Sequence[Row]) -> dict[str, Interval]:
    """Speed-ups, which drift does not touch; where the baseline did not run, plain speeds."""
    if all(row.speedup for row in rows):
        return {row.id: row.speedup for row in rows if row.speedup}
    return _rates(rows)


def _rates(rows: Sequence[Row]) -> dict[str, Interval]:
    rates = {row.id: row.samples / row.latency_ms.median for row in rows if row.latency_ms}
    return {row_id: Interval(value=rate, low=rate, high=rate) for row_id, rate in rates.items()}
