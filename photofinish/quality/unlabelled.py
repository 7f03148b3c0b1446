"""Estimates the F1 that a classifier loses, from the baseline's probabilities and no labels."""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit, logit

from photofinish.measure.outputs import Output
from photofinish.quality.distances import parts
from photofinish.quality.metrics.f1 import macro_f1
from photofinish.results.schema import Interval
from photofinish.results.stats import CONFIDENCE, digits

# Fewer sets of labels are drawn for many examples, so that about this many are drawn in all.
MIN_DRAWS, MAX_DRAWS, DRAWN_LABELS = 100, 400, 2**23
# The interval allows for a baseline whose logits are too small or too large by this factor.
MISCALIBRATION = 2
# Scores on a small scale, such as cosines, would make every flip look like a tie. They are
# stretched until the median example gives its best class these odds over the next.
MIN_MEDIAN_LOG_ODDS = float(logit(0.95))


def estimated_loss(
    scores: Output, baseline: np.ndarray, predicted: np.ndarray, weights: np.ndarray
) -> Interval:
    """Returns the loss of macro F1 that labels on these examples would probably show.

    `scores` are the baseline's, and `baseline` and `predicted` hold each side's classes for the
    scored examples. Where the sides agree, their class is taken for the label. Where they differ,
    one of the two classes is drawn, at the odds that the baseline gives them. Leaving the other
    classes out overstates the loss, but keeps a flat softmax from hiding it.
    """
    flipped = np.flatnonzero(predicted != baseline)
    if not flipped.size:
        return Interval(value=0, low=0, high=0)
    log_odds = _log_odds(scores, predicted)[flipped]
    draws = min(max(DRAWN_LABELS // len(baseline), MIN_DRAWS), MAX_DRAWS)

    def losses(factor: float) -> Iterator[float]:
        generator, labels = np.random.default_rng(0), baseline.copy()
        for _ in range(draws):
            kept = generator.random(len(flipped)) < expit(log_odds * factor)
            labels[flipped] = np.where(kept, baseline[flipped], predicted[flipped])
            yield macro_f1(labels, baseline, weights) - macro_f1(labels, predicted, weights)

    tail = (1 - CONFIDENCE) / 2
    value = max(float(np.mean(list(losses(1)))), 0.0)
    low = float(np.quantile(list(losses(1 / MISCALIBRATION)), tail))
    high = float(np.quantile(list(losses(MISCALIBRATION)), 1 - tail))
    return Interval(value=digits(value), low=digits(min(low, value)), high=digits(max(high, value)))


def _log_odds(scores: Output, predicted: np.ndarray) -> np.ndarray:
    """Returns the log of the odds that the baseline gives its own class over the predicted one.

    Scores that all lie between 0 and 1 are read as probabilities. Any others are read as logits,
    which have the same differences as log-probabilities.
    """
    probabilities = not any(((part < 0) | (part > 1)).any() for part, _ in parts(scores))
    found, start = [], 0
    for part, _ in parts(scores):
        # A NaN in padding is allowed, and gives a class that does not exist.
        classes = np.minimum(predicted[start : start + len(part)], part.shape[1] - 1)
        start += len(part)
        rows = part[: len(classes)]
        second, best = np.partition(rows, -2, axis=1)[:, -2:].T
        found.append([best, second, rows[np.arange(len(rows)), classes]])
    with np.errstate(divide="ignore", invalid="ignore"):
        best, second, chosen = np.log(np.hstack(found)) if probabilities else np.hstack(found)
        log_odds, leads = best - chosen, best - second
    leads = leads[leads > 0]
    stretch = max(MIN_MEDIAN_LOG_ODDS / np.median(leads), 1) if leads.size else 1
    return np.nan_to_num(log_odds * stretch, nan=0, posinf=np.inf)
