"""Whether a generation row's outputs are right, and its perplexity against the baseline's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from photofinish.measure.outputs import Output
from photofinish.quality import check as of_outputs
from photofinish.report.intervals import rule_of_three
from photofinish.results import stats
from photofinish.results.schema import Quality

# Neighbouring tokens are not independent, so the interval is over stretches of this many.
STRETCH = 16
# Dozens of random layers amplify FP8's rounding to about 0.5. Trained ones answer to perplexity.
ERROR_LIMITS = of_outputs.ERROR_LIMITS | {"fp8": 0.75}


class Answers(NamedTuple):
    """By sequence and token: the timed call's `tokens`, and some `logits` of a forced batch.

    `losses` and `guesses` are for each scored token of the text or, without one, of that batch.
    """

    tokens: np.ndarray
    logits: np.ndarray
    guesses: np.ndarray
    losses: np.ndarray


def judge(
    outputs: Sequence[Output],
    reference: Sequence[Output],
    expected: Sequence[Output],
    *,
    arithmetic: str,
) -> tuple[Quality, str | None]:
    """The reference may be of a smaller batch, whose sequences are the first of this one."""
    ours, theirs = (Answers(*(each[:] for each in side)) for side in (outputs, reference))
    shared = min(len(ours.tokens), len(theirs.tokens))
    logits, right = (e.logits[:shared].reshape(-1, e.logits.shape[-1]) for e in (ours, theirs))
    checked, fault = of_outputs.judge(
        [logits],
        [right],
        [right],
        scored=len(logits),
        labels=None,
        arithmetic=arithmetic,
        classifies=False,
        limits=ERROR_LIMITS,
    )
    count = min(len(ours.guesses), len(theirs.guesses))
    quality = Quality(
        examples=count,
        output_error=checked.output_error,
        least_cosine=checked.least_cosine,
        agreement=float(np.mean(ours.guesses[:count] == theirs.guesses[:count])),
        same_tokens=float(np.mean(ours.tokens[:shared] == theirs.tokens[:shared])),
    )
    if not len(ours.losses):
        return quality, fault
    with np.errstate(over="ignore", invalid="ignore"):
        perplexity = np.exp(ours.losses.mean(dtype=np.float64))
        # An interval takes two stretches, so a short text is cut in half.
        stretches = min(max(math.ceil(count / STRETCH), 2), len(ours.losses))
        rises = np.array_split(ours.losses - theirs.losses.astype(float), stretches)
        ratios = np.exp([each.mean() for each in rises])
    if not np.isfinite([perplexity, *ratios]).all():
        return quality, fault or "its perplexity is not finite"
    # Even where no token's loss changed, those of 3 in `count` others might.
    ratio = stats.ratio_interval(ratios.tolist(), rule_of_three(count))
    return replace(quality, perplexity=stats.digits(perplexity, 6), perplexity_ratio=ratio), fault
