"""Judges whether a row's outputs are right, and scores its predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from photofinish.interfaces import Metric
from photofinish.measure.outputs import Output, rows_of, shapes_of
from photofinish.quality import classes
from photofinish.quality.bootstrap import UndefinedScore
from photofinish.quality.distances import Distance, Padding, distance, parts
from photofinish.quality.metrics.f1 import F1
from photofinish.quality.scoring import Answers, is_informative, score
from photofinish.quality.unlabelled import estimated_loss
from photofinish.results.schema import Quality
from photofinish.results.stats import digits

# The limit on the relative output error depends on the coarsest arithmetic of the two sides.
# A constant output has an error of 1 or more.
ERROR_LIMITS = {"fp32": 0.001, "tf32": 0.05, "fp16": 0.05, "bf16": 0.25}
ERROR_LIMITS |= {"int8": 0.5, "fp8": 0.5, "int4": 0.75}
# The overall error can hide a few wrong examples, so each example has this many times the limit.
WORST_EXAMPLE_FACTOR = 10
# A random model's distance from itself is estimated on a few examples, so it gets a margin.
NOISE_FACTOR = 2
# Answers that cannot be subtracted are the same if they agree to this precision. Without a metric,
# a row is wrong unless this share of them is the same.
SAME_ANSWER_TOLERANCE, MIN_SAME_ANSWERS = 1e-3, 0.9
# This adds a task's metrics to a row's quality, from the row's outputs and the baseline's.
AddMetrics = Callable[[Quality, Sequence[Output], Sequence[Output]], Quality]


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
    metric: Metric | None = None,
    estimates_loss: bool = True,
    add_metrics: AddMetrics | None = None,
    outputs_read: int | None = None,
) -> tuple[Quality, str | None]:
    """Returns a row's quality, and the reason why the row is wrong, if it is.

    Quality is measured against `reference`, the baseline's outputs. The output check compares with
    `expected`, which differs from `reference` for a pruned model.

    All examples are checked. The first `scored` of them are also scored, each by its weight.
    With labels, a classifier gets its F1, which decides unless another `metric` is given. Any
    other model gets its scores from `add_metrics`, which may cover only the first `outputs_read`.
    `padding` maps an output's index to its padding, and `noise` is the output error that a
    random model has against itself. Without labels, a classifier's loss is estimated, unless
    `estimates_loss` is false because the baseline's probabilities mean nothing.
    """
    shapes, right = ([each.shape for each in side] for side in (outputs, expected))
    quality = Quality(examples=scored)
    if not outputs:
        return quality, "it returns no tensor"
    if shapes != right:
        return quality, f"outputs have shapes {shapes}, not {right}"
    if list(map(shapes_of, outputs)) != list(map(shapes_of, expected)):
        return quality, "for some examples, outputs have other sizes than the baseline's"
    if scores_output >= len(outputs) or len(outputs[scores_output]) < scored:
        return quality, f"it has no output {scores_output} with a row for each example"
    count = len(outputs[scores_output])
    ours, theirs = Answers(outputs, count, None), Answers(reference, count, None)
    truth = None if labels is None else np.asarray(labels)
    counted = np.ones(scored) if weights is None else np.asarray(weights, float)
    if classifies is not False and classes.holds_class_scores(outputs[scores_output], labels):
        threshold = classes.threshold_for(reference[scores_output])
        predicted, baseline = (
            classes.predicted_classes(side[scores_output], threshold)[:scored]
            for side in (outputs, reference)
        )
        ours, theirs = replace(ours, classes=predicted), replace(theirs, classes=baseline)
        agreement = float(np.average(predicted == baseline, weights=counted))
        quality = replace(quality, agreement=agreement)
        if truth is not None:
            f1 = score(F1, ours, theirs, truth, counted)
            quality = replace(
                quality.decided_by(F1.name, f1),
                f1=f1.value,
                f1_change=f1.change,
                accuracy=float(np.average(predicted == truth, weights=counted)),
                beats_chance=classes.beats_chance(truth, baseline),
            )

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
    fault = fault_of(checked, limits[arithmetic], arithmetic, noise)
    if add_metrics:
        quality, undefined = _with_metrics(quality, add_metrics, outputs, reference)
        quality = replace(quality, cosine=None if quality.beats_chance else least_cosine)
        fault = fault or undefined
        quality = _with_further(quality, found[outputs_read or len(found) :])
    # Unless the model is known to classify, only beating chance on the labels shows that it does.
    elif quality.agreement is None or (classifies is None and not quality.beats_chance):
        quality = replace(quality, cosine=least_cosine)
    else:
        quality = _with_further(quality, [e for i, e in enumerate(found) if i != scores_output])
    if noise:
        quality = replace(quality, unchecked="the model's outputs are random")
    elif estimates_loss and truth is None and quality.cosine is None and not add_metrics:
        assert ours.classes is not None and theirs.classes is not None
        loss = estimated_loss(reference[scores_output], theirs.classes, ours.classes, counted)
        quality = replace(quality, estimated_loss=loss)
    if metric and metric != F1 and truth is not None:
        try:
            quality = quality.decided_by(metric.name, score(metric, ours, theirs, truth, counted))
        except UndefinedScore as cause:
            fault = fault or str(cause)
        if not is_informative(metric, theirs, truth, counted):
            quality = replace(quality, beats_chance=False, cosine=least_cosine)
    return quality, fault


def _with_further(quality: Quality, further: Sequence[Distance]) -> Quality:
    """Records the distances of the outputs that no metric reads."""
    if not further:
        return quality
    return replace(
        quality,
        further_error=digits(max(each.error for each in further), 3),
        further_cosine=digits(min(each.cosine for each in further), 6),
    )


def judge_answers(
    outputs: Sequence[Output],
    reference: Sequence[Output],
    expected: Sequence[Output],
    *,
    scored: int,
    add_metrics: AddMetrics | None,
) -> tuple[Quality, str | None]:
    """Judges outputs whose distance means nothing, such as token ids or a list of boxes.

    A metric decides if it can. Otherwise the answers must be the baseline's own.
    """
    quality, count = Quality(examples=scored), len(expected[0])
    kinds, right = ([(len(e), len(e.shape)) for e in side] for side in (outputs, expected))
    if kinds != right:
        shapes, wanted = ([each.shape for each in side] for side in (outputs, expected))
        return quality, f"outputs have shapes {shapes}, not {wanted}"
    if _has(np.isnan, outputs) or (_has(np.isinf, outputs) and not _has(np.isinf, expected)):
        return quality, "non-finite outputs"
    quality, fault = replace(quality, agreement=_same_share(outputs, reference, scored)), None
    if add_metrics:
        quality, fault = _with_metrics(quality, add_metrics, outputs, reference)
    if (
        not quality.beats_chance
        and (same := _same_share(outputs, expected, count)) < MIN_SAME_ANSWERS
    ):
        fault = fault or (
            f"only {same:.0%} of its answers are the baseline's, and no metric shows that the "
            "others are as good"
        )
    return quality, fault


def _has(marks: Callable[[np.ndarray], np.ndarray], outputs: Sequence[Output]) -> bool:
    return any(marks(part).any() for output in outputs for part, _ in parts(output))


def _same_share(outputs: Sequence[Output], others: Sequence[Output], count: int) -> float:
    """Returns the share of examples with the same outputs. Whole numbers must match exactly."""

    def is_same(output: Output, other: Output, index: int) -> bool:
        ours, theirs = (np.asarray(rows_of(each, index, index + 1)) for each in (output, other))
        tolerance = 0 if np.array_equal(theirs, theirs.round()) else SAME_ANSWER_TOLERANCE
        return ours.shape == theirs.shape and np.allclose(ours, theirs, tolerance, tolerance)

    pairs = [pair for pair in zip(outputs, others, strict=True) if len(pair[0]) >= count]
    return float(np.mean([all(is_same(*p, index) for p in pairs) for index in range(count)]))


def _with_metrics(
    quality: Quality, add: AddMetrics, outputs: Sequence[Output], reference: Sequence[Output]
) -> tuple[Quality, str | None]:
    try:
        return add(quality, outputs, reference), None
    except UndefinedScore as cause:
        return quality, str(cause)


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
    if worst > (single := limit * WORST_EXAMPLE_FACTOR):
        return (
            f"output error {worst:.2g} on one example is past the {arithmetic} limit of {single:g}"
        )
    return None
