"""Orders requests of different sizes for timing, and chooses the lengths to pad them to."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

# Buckets are chosen among this many of the requests' lengths, each rounded up to a multiple.
MAX_BUCKETS, BUCKET_CHOICES, BUCKET_MULTIPLE = 4, 24, 8
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def batch_at(index: int, batch_size: int, count: int) -> list[int]:
    """Lists the examples of one batch. The last batch is filled up with the first examples."""
    return [each % count for each in range(index * batch_size, (index + 1) * batch_size)]


def spread_requests(
    count: int, batch_size: int, size_of: Callable[[list[int]], int]
) -> list[list[int]]:
    """Lists the examples of each request, which is a batch of consecutive ones.

    The first request has the median size. Each further one is a golden section further along the
    sizes, so that any few in a row, as a round takes them, stand for all.
    """
    batches = [batch_at(index, batch_size, count) for index in range(math.ceil(count / batch_size))]
    batches.sort(key=size_of)
    shares = (0.5 + GOLDEN_RATIO * np.arange(len(batches))) % 1
    return [batches[rank] for rank in shares.argsort().argsort()]


def bucket_lengths(lengths: Sequence[int], largest: int) -> list[int]:
    """Lists the few lengths, up to `largest`, that leave these requests with the least padding."""
    usual = np.quantile(lengths, np.linspace(0, 1, BUCKET_CHOICES), method="higher")
    rounded = {math.ceil(each / BUCKET_MULTIPLE) * BUCKET_MULTIPLE for each in usual}
    choices = sorted(each for each in rounded if each < largest)
    given = np.array(lengths)

    def padded_total(chosen: Sequence[int]) -> int:
        buckets = np.array([*chosen, largest])
        return int(buckets[buckets.searchsorted(given)].sum())

    sets = itertools.chain(*(itertools.combinations(choices, n) for n in range(MAX_BUCKETS)))
    return [*min(sets, key=padded_total), largest]
