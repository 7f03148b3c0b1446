"""Whether a row's outputs are right, and what they score."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import stats
from sklearn.metrics import accuracy_score, f1_score

from photofinish.measure.clock import Outputs
from photofinish.measure.stats import CONFIDENCE, digits
from photofinish.results import Interval, Quality

# Relative output error, by the coarsest arithmetic on either side. A constant scores 1 or more.
ERROR_LIMITS = {"fp32": 0.001, "tf32": 0.05, "fp16": 0.05, "bf16": 0.25, "int8": 0.5, "fp8": 0.5}
# A fault in a few examples hides in the whole, so none may be this many times past the limit.
WORST_EXAMPLE_FACTOR = 10
RESAMPLES = 1000


def judge(
    outputs: Outputs,
    reference: Outputs,
    expected: Outputs,
    *,
    scored: int,
    labels: Sequence[int] | None,
    arithmetic: str,
) -> tuple[Quality, str | None]:
    """The first `scored` examples give the quality, against `reference`; all are checked."""
    shapes, right = ([each.shape[1:] for each in side] for side in (outputs, expected))
    if not outputs:
        return Quality(examples=scored), "it returns no tensor"
    if shapes != right:
        return Quality(examples=scored), f"outputs have shapes {shapes}, not {right}"
    quality = _quality(outputs[0][:scored], reference[0][:scored], labels)
    broken = np.any([~np.isfinite(_rows(each)).all(axis=1) for each in outputs], axis=0)
    if broken.any():
        return quality, f"non-finite outputs for {broken.sum()} of {len(broken)} checked examples"
    overall, worst = _largest_errors(outputs, expected)
    from_baseline = overall if expected is reference else _largest_errors(outputs, reference)[0]
    limit = ERROR_LIMITS[arithmetic]
    fault = None
    if overall > limit:
        fault = f"output error {overall:.2g} is past the {arithmetic} limit of {limit:g}"
    elif worst > (most := limit * WORST_EXAMPLE_FACTOR):
        fault = (
            f"output error {worst:.2g} on one example is past the {arithmetic} limit of {most:g}"
        )
    return replace(quality, output_error=digits(from_baseline, 3)), fault


def _largest_errors(outputs: Outputs, others: Outputs) -> np.ndarray:
    return np.max([output_error(*pair) for pair in zip(outputs, others, strict=True)], axis=0)


def output_error(output: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """The error over all examples and of the worst, against how much the reference varies.

    Against the reference's size, a constant would pass wherever outputs share a large offset.
    """
    ours, theirs = _rows(output).astype(np.float64), _rows(reference).astype(np.float64)
    size = np.sqrt(np.square(theirs).sum(axis=1).mean())
    spread = np.sqrt(theirs.var(axis=0).sum())
    scale = spread if spread > 1e-5 * size else size or 1.0
    errors = np.linalg.norm(ours - theirs, axis=1) / scale
    return float(np.sqrt(np.square(errors).mean())), float(errors.max())


def _quality(scores: np.ndarray, reference: np.ndarray, labels: Sequence[int] | None) -> Quality:
    if scores.ndim != 2 or scores.shape[1] < 2:
        return Quality(examples=len(scores))
    ours, theirs = _predictions(scores), _predictions(reference)
    quality = Quality(examples=len(scores), agreement=float(np.mean(ours == theirs)))
    if labels is None:
        return quality
    f1, baseline_f1 = (
        f1_score(labels, each, labels=np.unique(labels), average="macro", zero_division=0)
        for each in (ours, theirs)
    )
    low, high = _f1_change_bounds(np.asarray(labels), ours, theirs)
    change = Interval(value=float(f1 - baseline_f1), low=digits(low), high=digits(high))
    accuracy = float(accuracy_score(labels, ours))
    return replace(quality, accuracy=accuracy, f1=float(f1), f1_change=change)


def _predictions(scores: np.ndarray) -> np.ndarray:
    """The best class; where scores are not finite, one that does not exist."""
    return np.where(np.isfinite(scores).all(axis=1), scores.argmax(axis=1), scores.shape[1])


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
        batch=50,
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


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1)
