"""Judges whether a row's outputs are right, and scores its predictions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats
from sklearn.metrics import accuracy_score, f1_score

from photofinish.measure.outputs import Output
from photofinish.quality.distances import VALUES_AT_ONCE, Distance, Padding, distance, parts, width
from photofinish.results.schema import Interval, Quality
from photofinish.results.stats import CONFIDENCE, digits

# Relative output error, by the coarsest arithmetic on either side. A constant scores 1 or more.
ERROR_LIMITS = {"fp32": 0.001, "tf32": 0.05, "fp16": 0.05, "bf16": 0.25, "int8": 0.5, "fp8": 0.5}
# A fault in a few examples hides in the whole, so none may be this many times past the limit.
WORST_EXAMPLE_FACTOR = 10
# A random model's distance from itself is estimated on a few examples, so it gets a margin.
NOISE_FACTOR = 2
RESAMPLES = 1000


def judge(
    outputs: Sequence[Output],
    reference: Sequence[Output],
    expected: Sequence[Output],
    *,
    scored: int,
    labels: Sequence[int] | None,
    arithmetic: str,
    weights: Sequence[float] | None = None,
    classifies: bool | None = True,
    scores_output: int = 0,
    padding: Mapping[int, Padding] | None = None,
    noise: float = 0,
    limits: Mapping[str, float] = ERROR_LIMITS,
) -> tuple[Quality, str | None]:
    """Gives a row's quality against `reference`, and why it is wrong if it is not `expected`.

    The first `scored` examples give the scores, each counted by its weight; all are checked.
    `padding` is by output, and `noise` is how far a random model lies from itself.
    """
    shapes, right = ([each.shape for each in side] for side in (outputs, expected))
    quality = Quality(examples=scored)
    if not outputs:
        return quality, "it returns no tensor"
    if shapes != right:
        return quality, f"outputs have shapes {shapes}, not {right}"
    if scores_output >= len(outputs) or len(outputs[scores_output]) < scored:
        return quality, f"it has no output {scores_output} with a row for each example"
    if classifies is not False:
        scores = outputs[scores_output], reference[scores_output]
        quality = _by_classes(*scores, scored, labels, weights)

    def distances(others: Sequence[Output]) -> list[Distance]:
        pairs = enumerate(zip(outputs, others, strict=True))
        return [distance(*pair, (padding or {}).get(index)) for index, pair in pairs]

    checked, count = distances(expected), len(outputs[0])
    if broken := max(each.non_finite for each in checked):
        return quality, f"non-finite outputs for {broken} of {count} checked examples"
    if not any(np.isfinite(part).any() for part, _ in parts(outputs[scores_output])):
        return quality, f"non-finite outputs for {count} of {count} checked examples"
    found = checked if expected is reference else distances(reference)
    least_cosine = digits(min(each.cosine for each in found), 6)
    error = digits(max(each.error for each in found), 3)
    quality = replace(quality, output_error=error, least_cosine=least_cosine)
    # Unless the model is known to classify, only labels that it gets right show that it does.
    if quality.agreement is None or (classifies is None and not quality.beats_chance):
        quality = replace(quality, cosine=least_cosine)
    elif further := [each for index, each in enumerate(found) if index != scores_output]:
        quality = replace(
            quality,
            further_error=digits(max(each.error for each in further), 3),
            further_cosine=digits(min(each.cosine for each in further), 6),
        )
    if noise:
        quality = replace(quality, unchecked="the model's outputs are random")
    return quality, fault_of(checked, limits[arithmetic], arithmetic, noise)


def fault_of(
    found: Sequence[Distance], limit: float, arithmetic: str, noise: float = 0
) -> str | None:
    """Says why outputs at these distances are wrong, if they are."""
    limit = digits(limit + NOISE_FACTOR * noise, 2)
    error, worst = max(each.error for each in found), max(each.worst for each in found)
    if not noise and (unmasked := max(each.unmasked for each in found)):
        return f"in {unmasked} example(s) it gives ordinary values where the baseline has a mask"
    if error > limit:
        return f"output error {error:.2g} is past the {arithmetic} limit of {limit:g}"
    if worst > (most := limit * WORST_EXAMPLE_FACTOR):
        return f"output error {worst:.2g} on one example is past the {arithmetic} limit of {most:g}"
    return None


def _by_classes(
    scores: Output,
    reference: Output,
    scored: int,
    labels: Sequence[int] | None,
    weights: Sequence[float] | None,
) -> Quality:
    binary = width(scores) == 1 and labels is not None and max(labels) <= 1
    if len(scores.shape) > 2 or not (width(scores) > 1 or binary):
        return Quality(examples=scored)
    # One score is a probability if the baseline's all could be, and otherwise a logit.
    probability = binary and all(((p >= 0) & (p <= 1)).all() for p, _ in parts(reference))
    ours, theirs = (_predictions(each, 0.5 * probability)[:scored] for each in (scores, reference))
    quality = Quality(examples=scored, agreement=float(np.average(ours == theirs, weights=weights)))
    if labels is None:
        return quality
    truth = np.asarray(labels)
    settings = {"labels": np.unique(truth), "sample_weight": weights, "zero_division": 0}
    f1, baseline_f1 = (
        f1_score(truth, each, average="macro", **settings) for each in (ours, theirs)
    )
    counted = np.ones(scored) if weights is None else np.asarray(weights)
    hits, chance = int(np.sum(theirs == truth)), _chance(truth, theirs)
    return replace(
        quality,
        accuracy=float(accuracy_score(truth, ours, sample_weight=weights)),
        f1=float(f1),
        f1_change=_f1_change(float(f1 - baseline_f1), truth, ours, theirs, counted),
        beats_chance=bool(hits == scored or stats.binom.sf(hits - 1, scored, chance) < 0.01),
    )


def _chance(labels: np.ndarray, predictions: np.ndarray) -> float:
    """Gives the accuracy of the same predictions in a random order."""
    classes = max(labels.max(), predictions.max()) + 1
    true, predicted = (np.bincount(each, minlength=classes) for each in (labels, predictions))
    return float(true @ predicted) / len(labels) ** 2


def _predictions(scores: Output, threshold: float) -> np.ndarray:
    """Gives each example's best class. Scores with a NaN get a class that does not exist."""
    found = []
    for part, _ in parts(scores):
        best = part.argmax(axis=1) if part.shape[1] > 1 else part[:, 0] > threshold
        found.append(np.where(np.isnan(part).any(axis=1), part.shape[1] + 1, best))
    return np.concatenate(found)


def _f1_change(
    change: float, labels: np.ndarray, ours: np.ndarray, theirs: np.ndarray, weights: np.ndarray
) -> Interval:
    """Adds a 95% interval to the change, from a paired bootstrap over the examples.

    A bootstrap cannot see changes that the sample lacks, and 3 in n examples may hide one (the
    rule of three). Macro F1 counts every class alike, so a rare class lowers that n.
    """

    def resampled(drawn: np.ndarray) -> float:
        new, old = (macro_f1(labels[drawn], each[drawn], weights[drawn]) for each in (ours, theirs))
        return new - old

    counts = np.unique(labels, return_counts=True)[1]
    unseen = 3 * np.sum(1 / counts) / len(counts) ** 2
    low, high = change - unseen, change + unseen
    if len(labels) > 1 and not np.array_equal(ours, theirs):
        bounds = stats.bootstrap(
            (np.arange(len(labels)),),
            resampled,
            vectorized=False,
            n_resamples=RESAMPLES,
            batch=min(50, math.ceil(VALUES_AT_ONCE / len(labels))),
            confidence_level=CONFIDENCE,
            method="percentile",
            rng=np.random.default_rng(0),
        ).confidence_interval
        low, high = min(low, bounds.low), max(high, bounds.high)
    return Interval(value=change, low=digits(max(low, -1)), high=digits(min(high, 1)))


def macro_f1(
    labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Gives scikit-learn's figure without its input checks, which take seconds in a bootstrap."""
    classes = max(labels.max(), predictions.max()) + 1
    weights = np.ones(len(labels)) if weights is None else weights
    true, predicted = (np.bincount(each, weights, classes) for each in (labels, predictions))
    hits = np.bincount(labels, weights * (labels == predictions), classes)
    present = true > 0
    return float(np.mean(2 * hits[present] / (true + predicted)[present]))
