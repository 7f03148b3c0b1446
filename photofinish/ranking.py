"""Which rows may win, and which do."""

from collections.abc import Sequence

from photofinish.results import Final, Interval, Limits, Quality, Row

# Rounds cannot see a steady difference between processes, so rows this near meet in a final.
CLOSE = 1.10
ROUNDING = 1e-9


def why_unsound(row: Row, limits: Limits) -> str | None:
    if row.status != "ok":
        return row.reason or row.status
    quality = row.quality
    if quality is None or not _has_scores(quality) or row.params.get("random_weights"):
        # The output check held it against the pruned model, so it says nothing of the pruning.
        unchecked = "without trained weights, nothing shows what pruning has cost"
        return unchecked if row.params.get("pruning") else None
    if quality.perplexity_ratio is not None:
        rise, most = quality.perplexity_ratio.value - 1, limits.max_perplexity_rise
        too_much = f"raises perplexity by {rise:.1%}, and the limit is {most * 100:g}%"
        return too_much if rise > most + ROUNDING else None
    if quality.cosine is not None:
        if quality.cosine < limits.min_cosine - ROUNDING:
            return (
                f"has a cosine similarity of {quality.cosine:.4f} with the baseline, "
                f"and {limits.min_cosine:g} is needed"
            )
        if (error := quality.output_error or 0) > limits.max_output_error + ROUNDING:
            return f"has an output error of {error:g}, and the limit is {limits.max_output_error:g}"
    if quality.f1_change is not None:
        drop = -quality.f1_change.value
        if drop > limits.max_f1_drop + ROUNDING:
            return f"loses {drop:.4f} of F1, and the limit is {limits.max_f1_drop:g}"
    elif quality.cosine is None and (quality.agreement or 0) < limits.min_agreement - ROUNDING:
        return (
            f"agrees with the baseline on {quality.agreement or 0:.1%} of predictions, "
            f"and {limits.min_agreement * 100:g}% is needed"
        )
    return None


def _has_scores(quality: Quality) -> bool:
    scores = (quality.f1_change, quality.agreement, quality.cosine, quality.perplexity_ratio)
    return any(each is not None for each in scores)


def leaders(heat: Sequence[Row], finals: Sequence[Final], limits: Limits) -> list[Row]:
    """The fastest sound row among rows with one baseline, then those too close to call."""
    racing = (row for row in heat if row.latency_ms and not row.ran.get("ceiling"))
    sound = [row for row in racing if not why_unsound(row, limits)]
    ids = {row.id for row in sound}
    held = [final for final in finals if {final.first, final.second} <= ids]
    beaten = {each for f in held if f.winner for each in (f.first, f.second) if each != f.winner}
    speeds = _speeds(sound)
    unbeaten = [row for row in sound if row.id not in beaten] or sound
    ranked = sorted(unbeaten, key=lambda row: -speeds[row.id].value)
    if not ranked:
        return []
    ranked = _graphs_by_time(ranked)
    # A noisy baseline can put speed-ups in the wrong order, so plain speeds count as well.
    views = (speeds, _rates(sound))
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
