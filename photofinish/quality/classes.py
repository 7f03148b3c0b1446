"""Turns a classifier's scores into predicted classes, and tests whether they beat guessing."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from photofinish.measure.outputs import Output
from photofinish.quality.distances import parts, width


def holds_class_scores(output: Output, labels: Sequence[int] | None) -> bool:
    """Tells whether the output has a score per class, or a single score for binary labels."""
    binary = width(output) == 1 and labels is not None and max(labels) <= 1
    return len(output.shape) <= 2 and (width(output) > 1 or binary)


def threshold_for(scores: Output) -> float:
    """Returns the threshold for a single score: 0.5 if all could be probabilities, else 0."""
    return 0.5 if width(scores) == 1 and could_be_probabilities(scores) else 0.0


def could_be_probabilities(scores: Output) -> bool:
    return all(((part >= 0) & (part <= 1)).all() for part, _ in parts(scores))


def predicted_classes(scores: Output, threshold: float) -> np.ndarray:
    """Returns each example's best class. Scores with a NaN get a class that does not exist."""
    found = []
    for part, _ in parts(scores):
        best = part.argmax(axis=1) if part.shape[1] > 1 else part[:, 0] > threshold
        found.append(np.where(np.isnan(part).any(axis=1), part.shape[1] + 1, best))
    return np.concatenate(found)


def beats_chance(labels: np.ndarray, predictions: np.ndarray) -> bool:
    """Tells whether the predictions are clearly more accurate than they would be if shuffled."""
    classes = max(labels.max(), predictions.max()) + 1
    true, predicted = (np.bincount(each, minlength=classes) for each in (labels, predictions))
    hits, count = int(np.sum(predictions == labels)), len(labels)
    chance = float(true @ predicted) / count**2
    return bool(hits == count or stats.binom.sf(hits - 1, count, chance) < 0.01)
