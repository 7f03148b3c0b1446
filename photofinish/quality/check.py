"""Judges whether a row's outputs are right, and scores its predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from photofinish.interfaces import Metric
from photofinish.measure.outputs import Output
from photofinish.quality import classes
from photofinish.quality.distances import Distance, Padding, distance, parts
from photofinish.quality.metrics.f1 import F1
from photofinish.quality.scoring import Answers, UndefinedScore, score
from photofinish.quality.unlabelled import estimated_loss
from photofinish.results.schema import Quality
from photofinish.results.stats import digits

# The limit on the relative output error depends on the coarsest arithmetic of the two sides.
# A constant output has an error of 1 or more.
ERROR_LIMITS = {"fp32": 0.001, "tf32": 0.05, "fp16": 0.05, "bf16": 0.25, "int8": 0.5, "fp8": 0.5}
# The overall error can hide a few wrong examples, so each example has this many times the limit.
WORST_EXAMPLE_FACTOR = 10
# A random model's distance from itself is estimated on a few examples, so it gets a margin.
NOISE_FACTOR = 2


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
) -> tuple[Quality, str | None]:
    """Returns a row's quality against `reference`, and why it is wrong if it is not `expected`.

    All examples are checked. The first `scored` of them are also scored, each by its weight.
    With labels, a classifier gets its F1, which decides unless another `metric` is given.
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
    # Unless the model is known to classify, only beating chance on the labels shows that it does.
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
    elif estimates_loss and truth is None and quality.cosine is None:
        assert ours.classes is not None and theirs.classes is not None
        loss = estimated_loss(reference[scores_output], theirs.classes, ours.classes, counted)
        quality = replace(quality, estimated_loss=loss)
    fault = fault_of(checked, limits[arithmetic], arithmetic, noise)
    if metric and metric != F1 and truth is not None:
        try:
            quality = quality.decided_by(metric.name, score(metric, ours, theirs, truth, counted))
        except UndefinedScore as undefined:
            fault = fault or str(undefined)
    return quality, fault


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
