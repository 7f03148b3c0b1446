"""Whether a row's outputs are right, and what they score. Outputs are read a part at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats
from sklearn.metrics import accuracy_score, f1_score

from photofinish.measure.outputs import Output
from photofinish.measure.stats import CONFIDENCE, digits
from photofinish.results import Interval, Quality

# Relative output error, by the coarsest arithmetic on either side. A constant scores 1 or more.
ERROR_LIMITS = {"fp32": 0.001, "tf32": 0.05, "fp16": 0.05, "bf16": 0.25, "int8": 0.5, "fp8": 0.5}
# A fault in a few examples hides in the whole, so none may be this many times past the limit.
WORST_EXAMPLE_FACTOR = 10
RESAMPLES = 1000
VALUES_AT_ONCE = 2**20


def judge(
    outputs: Sequence[Output],
    reference: Sequence[Output],
    expected: Sequence[Output],
    *,
    scored: int,
    labels: Sequence[int] | None,
    arithmetic: str,
    classifies: bool | None = True,
    scores_output: int = 0,
    limits: Mapping[str, float] = ERROR_LIMITS,
) -> tuple[Quality, str | None]:
    """The first `scored` examples give the quality, against `reference`; all are checked."""
    shapes, right = ([each.shape for each in side] for side in (outputs, expected))
    if not outputs:
        return Quality(examples=scored), "it returns no tensor"
    if shapes != right:
        return Quality(examples=scored), f"outputs have shapes {shapes}, not {right}"
    quality = Quality(examples=scored)
    if scores_output >= len(outputs) or len(outputs[scores_output]) < scored:
        return quality, f"it has no output {scores_output} with a row for each example"
    if classifies is not False:
        quality = _by_classes(outputs[scores_output], reference[scores_output], scored, labels)
    broken = max(sum(int((~np.isfinite(p)).any(1).sum()) for p in _parts(each)) for each in outputs)
    if broken:
        return quality, f"non-finite outputs for {broken} of {len(outputs[0])} checked examples"
    # Unless the model is known to classify, only labels that it gets right show that it does.
    if quality.agreement is None or (classifies is None and not quality.beats_chance):
        least = min(cosine(*pair) for pair in zip(outputs, reference, strict=True))
        quality = replace(quality, cosine=digits(least, 6))
    overall, worst = _largest_errors(outputs, expected)
    from_baseline = overall if expected is reference else _largest_errors(outputs, reference)[0]
    limit = limits[arithmetic]
    fault = None
    if overall > limit:
        fault = f"output error {overall:.2g} is past the {arithmetic} limit of {limit:g}"
    elif worst > (most := limit * WORST_EXAMPLE_FACTOR):
        fault = (
            f"output error {worst:.2g} on one example is past the {arithmetic} limit of {most:g}"
        )
    return replace(quality, output_error=digits(from_baseline, 3)), fault


def _largest_errors(outputs: Sequence[Output], others: Sequence[Output]) -> np.ndarray:
    return np.max([output_error(*pair) for pair in zip(outputs, others, strict=True)], axis=0)


def output_error(output: Output, reference: Output) -> tuple[float, float]:
    """The error over all examples and of the worst, against how much the reference varies.

    Against the reference's size, a constant would pass wherever outputs share a large offset.
    """
    mean = sum(part.sum(axis=0) for part in _parts(reference)) / len(reference)
    variance, distances = 0.0, []
    for ours, theirs in zip(_parts(output), _parts(reference), strict=True):
        variance += np.square(theirs - mean).sum() / len(reference)
        distances.append(np.linalg.norm(ours - theirs, axis=1))
    spread, size = np.sqrt([variance, variance + np.square(mean).sum()])
    errors = np.concatenate(distances) / (spread if spread > 1e-5 * size else size or 1.0)
    return float(np.sqrt(np.square(errors).mean())), float(errors.max())


def cosine(output: Output, reference: Output) -> float:
    """The mean over examples. Where each is one number, all together make one vector."""
    pairs = zip(_parts(output), _parts(reference), strict=True)
    sums = np.hstack([[(a * b).sum(1), (a * a).sum(1), (b * b).sum(1)] for a, b in pairs])
    product, ours, theirs = sums.sum(1, keepdims=True) if _width(output) == 1 else sums
    both_zero = (ours == theirs).astype(float)
    lengths = np.sqrt(ours * theirs)
    return float(np.divide(product, lengths, out=both_zero, where=lengths > 0).mean())


def _by_classes(
    scores: Output, reference: Output, scored: int, labels: Sequence[int] | None
) -> Quality:
    width = _width(scores)
    binary = width == 1 and labels is not None and max(labels) <= 1
    if len(scores.shape) > 2 or not (width > 1 or binary):
        return Quality(examples=scored)
    # One score is a probability if the baseline's all could be, and otherwise a logit.
    probability = binary and all(((p >= 0) & (p <= 1)).all() for p in _parts(reference))
    ours, theirs = (_predictions(each, 0.5 * probability)[:scored] for each in (scores, reference))
    quality = Quality(examples=scored, agreement=float(np.mean(ours == theirs)))
    if labels is None:
        return quality
    f1, baseline_f1 = (
        f1_score(labels, each, labels=np.unique(labels), average="macro", zero_division=0)
        for each in (ours, theirs)
    )
    low, high = _f1_change_bounds(np.asarray(labels), ours, theirs)
    hits, chance = int(np.sum(theirs == labels)), _chance(np.asarray(labels), theirs)
    return replace(
        quality,
        accuracy=float(accuracy_score(labels, ours)),
        f1=float(f1),
        f1_change=Interval(value=float(f1 - baseline_f1), low=digits(low), high=digits(high)),
        beats_chance=bool(hits == scored or stats.binom.sf(hits - 1, scored, chance) < 0.01),
    )


def _chance(labels: np.ndarray, predictions: np.ndarray) -> float:
    """The accuracy of the same predictions in any order."""
    classes = max(labels.max(), predictions.max()) + 1
    true, predicted = (np.bincount(each, minlength=classes) for each in (labels, predictions))
    return float(true @ predicted) / len(labels) ** 2


def _predictions(scores: Output, threshold: float) -> np.ndarray:
    """The best class; where scores are not finite, one that does not exist."""
    found = []
    for part in _parts(scores):
        best = part.argmax(axis=1) if part.shape[1] > 1 else part[:, 0] > threshold
        found.append(np.where(np.isfinite(part).all(axis=1), best, part.shape[1] + 1))
    return np.concatenate(found)


def _f1_change_bounds(
    labels: np.ndarray, ours: np.ndarray, theirs: np.ndarray
) -> tuple[float, float]:
    """A paired bootstrap over the examples."""
    if len(labels) < 2 or np.array_equal(ours, theirs):
        return 0.0, 0.0
    return stats.bootstrap(
        (labels, ours, theirs),
        lambda truth, a, b: macro_f1(truth, a) - macro_f1(truth, b),
        paired=True,
        vectorized=False,
        n_resamples=RESAMPLES,
        batch=min(50, math.ceil(VALUES_AT_ONCE / len(labels))),
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval


def macro_f1(labels: np.ndarray, predictions: np.ndarray) -> float:
    """scikit-learn's figure without its input checks, which would take seconds over a bootstrap."""
    classes = max(labels.max(), predictions.max()) + 1
    true, predicted, hits = (
        np.bincount(each, minlength=classes)
        for each in (labels, predictions, labels[labels == predictions])
    )
    present = true > 0
    return float(np.mean(2 * hits[present] / (true + predicted)[present]))


def _width(output: Output) -> int:
    return math.prod(output.shape[1:])


def _parts(output: Output) -> Iterator[np.ndarray]:
    """A few examples at a time, each as one row."""
    step = math.ceil(VALUES_AT_ONCE / max(_width(output), 1))
    for start in range(0, len(output), step):
        part = output[start : start + step]
        yield part.reshape(len(part), _width(output)).astype(np.float64)
