"""Macro F1, the metric that decides for a classifier unless the user names another."""

import numpy as np

from photofinish.interfaces import Metric
from photofinish.quality.classes import predicted_classes, threshold_for
from photofinish.registry import register_metric


def f1(outputs: list[np.ndarray], labels: np.ndarray) -> float:
    return macro_f1(labels, predicted_classes(outputs[0], threshold_for(outputs[0])))


def macro_f1(
    labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Returns the mean F1 of the classes that occur in the labels.

    scikit-learn gives the same figure, but its input checks take seconds in a bootstrap.
    """
    classes = max(labels.max(), predictions.max()) + 1
    weights = np.ones(len(labels)) if weights is None else weights
    true, predicted = (np.bincount(each, weights, classes) for each in (labels, predictions))
    hits = np.bincount(labels, weights * (labels == predictions), classes)
    present = true > 0
    return float(np.mean(2 * hits[present] / (true + predicted)[present]))


def min_margin(labels: np.ndarray) -> float:
    """Applies the rule of three to macro F1, where a rare class counts as much as a common one."""
    counts = np.unique(labels, return_counts=True)[1]
    return float(3 * np.sum(1 / counts) / len(counts) ** 2)


F1 = Metric(name="f1", title="F1", function=f1, from_classes=macro_f1, min_margin=min_margin)
register_metric(F1)
