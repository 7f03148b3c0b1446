"""Judges a generation row's outputs, and compares its scores on the text with the baseline's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from photofinish.measure.outputs import Output
from photofinish.quality import check
from photofinish.results import stats
from photofinish.results.intervals import rule_of_three
from photofinish.results.schema import KL, Limits, Quality, Score, perplexity_score

# Neighbouring tokens are not independent, so the interval is over blocks of this many tokens.
BLOCK_TOKENS = 16
# Dozens of layers with random weights amplify FP8's rounding to an output error of about 0.5.
# The wider limit is safe for trained weights, which perplexity judges as well.
ERROR_LIMITS = check.ERROR_LIMITS | {"fp8": 0.75}
# An engine's own loop may take another path than the one that is scored, and must agree with it.
MAX_GAP = 0.05


class Answers(NamedTuple):
    """What a generation row is judged by. `tokens` and `logits` are indexed by sequence and token.

    `tokens` come from the timed call, and `logits` are some of those of a teacher-forced batch.
    `losses` and `guesses` have a value for each scored token of the text. Without a text, they
    are taken from that batch. `text_logits` has every logit of some of the text's tokens.
    `gap` says how far below its best logit an engine rates the worst token of its timed call.
    """

    tokens: np.ndarray
    logits: np.ndarray
    guesses: np.ndarray
    losses: np.ndarray
    text_logits: np.ndarray = np.empty(0)
    gap: np.ndarray = np.zeros(1)


def judge(
    outputs: Sequence[Output],
    reference: Sequence[Output],
    expected: Sequence[Output],
    *,
    arithmetic: str,
) -> tuple[Quality, str | None]:
    """Returns the row's quality, and why its outputs are wrong if they are.

    The reference may come from a smaller batch, whose sequences are the first ones of this batch.
    """
    ours, theirs = (Answers(*(each[:] for each in side)) for side in (outputs, reference))
    shared = min(len(ours.tokens), len(theirs.tokens))
    logits, right = (e.logits[:shared].reshape(-1, e.logits.shape[-1]) for e in (ours, theirs))
    checked, fault = check.judge(
        [logits],
        [right],
        [right],
        scored=len(logits),
        labels=None,
        arithmetic=arithmetic,
        classifies=False,
        limits=ERROR_LIMITS,
    )
    if not fault and not ours.gap[0] <= MAX_GAP:
        fault = f"its own loop chose a token that its logits rate {ours.gap[0]:.2g} below the best"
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
        rises = _blocks(ours.losses - theirs.losses.astype(float))
        ratios = np.exp([each.mean() for each in rises])
    if not np.isfinite([perplexity, *ratios]).all():
        return quality, fault or "its perplexity is not finite"
    # Even if no scored token's loss changed, 3 in `count` unseen tokens might (the rule of three).
    ratio = stats.ratio_interval(ratios.tolist(), rule_of_three(count))
    score = perplexity_score(stats.digits(perplexity, 6), ratio)
    quality = replace(quality, perplexity=score.value, perplexity_ratio=ratio)
    quality = quality.decided_by("perplexity", score)
    if len(ours.text_logits):
        divergence = kl_score(theirs.text_logits, ours.text_logits)
        quality = replace(quality, metrics=quality.metrics | {KL: divergence})
    return quality, fault


def kl_score(baseline: np.ndarray, logits: np.ndarray) -> Score:
    """Returns the mean KL divergence of the next token's distribution from the baseline's."""
    means = []
    for pair in zip(_blocks(baseline), _blocks(logits), strict=True):
        expected, found = (log_softmax(each.astype(np.float32), 1) for each in pair)
        means.append(max(float((np.exp(expected) * (expected - found)).sum(1).mean()), 0))
    interval = stats.amount_interval(means)
    return Score(
        value=interval.value,
        change=interval,
        title="KL divergence",
        higher_is_better=False,
        limit=Limits.max_kl,
    )


def _blocks(values: np.ndarray) -> list[np.ndarray]:
    """Splits the tokens' values into blocks. An interval takes two, so a short text is halved."""
    return np.array_split(values, min(max(math.ceil(len(values) / BLOCK_TOKENS), 2), len(values)))
