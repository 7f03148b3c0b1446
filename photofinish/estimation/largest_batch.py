"""Finds the largest batch that fits, from only a few traces."""

import bisect
from collections.abc import Callable
from dataclasses import replace

from photofinish.estimation.allocator import Peak
from photofinish.estimation.trace import Trace
from photofinish.request import MAX_BATCH_SIZE

TOLERANCE = 0.002


def largest_batch(
    trace: Callable[[int], Trace], peak: Callable[[Trace], Peak], anchors: tuple[int, int]
) -> int:
    """Returns the largest batch size that fits, or 0 if none does.

    Most allocations grow linearly with the batch, so the search extrapolates from the two `anchors`
    and checks its answer with a trace. If that check fails, it traces every size that it tries.
    """
    first, second = map(trace, anchors)

    def extrapolated(size: int) -> Trace:
        share = (size - anchors[0]) / (anchors[1] - anchors[0])
        blocks = [
            replace(a, size=max(round(a.size + share * (b.size - a.size)), 0))
            if a.size != b.size
            else a
            for a, b in zip(first.blocks, second.blocks, strict=True)
        ]
        return replace(first, blocks=blocks)

    if len(first.blocks) == len(second.blocks):
        found = _last_that_fits(lambda size: bool(peak(extrapolated(size)).fits))
        checked = trace(size := max(found, anchors[0]))
        # The masks of a huge batch are too large to follow, so its own trace is the worse guide.
        if checked.guessed and not first.guessed:
            return found
        real, predicted = peak(checked), peak(extrapolated(size))
        if real.fits == predicted.fits and abs(real.total / predicted.total - 1) <= TOLERANCE:
            return found
    return _last_that_fits(lambda size: bool(peak(trace(max(size, 1))).fits))


def _last_that_fits(fits: Callable[[int], bool]) -> int:
    high = 2
    while high <= MAX_BATCH_SIZE and fits(high):
        high *= 2
    low = high // 2 if high > 2 else 0
    sizes = range(low + 1, min(high, MAX_BATCH_SIZE + 1))
    return low + bisect.bisect_left(sizes, True, key=lambda size: not fits(size))
