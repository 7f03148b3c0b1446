"""Draws examples from a caller's dataset or loader, so that no rare class is missed."""

import heapq
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Sized
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

EXTRA_PER_CLASS = 32
# With many classes each gets fewer, since 32 images of each of 1,000 would take 19 GB.
MAX_EXTRA = 4096


class Sample:
    """A seeded random sample of `size` examples, and some more of every class, in one pass.

    Each example gets a random key, and those with the highest keys are kept.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.counts: Counter[str] = Counter()
        self.seen = 0
        self._keys = random.Random(0)
        self._proportional: list[tuple[float, int, str]] = []
        self._extra: dict[str, list[tuple[float, int]]] = defaultdict(list)

    def offer(self, label: str) -> bool:
        """Counts the next example, and tells whether it may end up in the sample.

        An example without a label has empty text for one.
        """
        position, self.seen = self.seen, self.seen + 1
        if label:
            self.counts[label] += 1
        entry = (self._keys.random(), position, label)
        if len(self._proportional) < self.size:
            heapq.heappush(self._proportional, entry)
            return True
        key, spare, spare_label = heapq.heappushpop(self._proportional, entry)
        extra = self._extra[spare_label]
        if spare_label and len(extra) < self._per_class:
            heapq.heappush(extra, (key, spare))
            return True
        return heapq.heappushpop(extra, (key, spare))[1] != position

    def positions(self, every_class: bool = True) -> list[int]:
        """Gives the sample by the order in which the examples were offered."""
        drawn = [position for _, position, _ in self._proportional]
        if every_class:
            for extra in self._extra.values():
                drawn += [position for _, position in heapq.nlargest(self._per_class, extra)]
        return sorted(drawn)

    @property
    def _per_class(self) -> int:
        return min(EXTRA_PER_CLASS, MAX_EXTRA // max(len(self.counts), 1))


def loader_indices(loader: DataLoader[Any]) -> list[Any] | None:
    """Lists the examples that the loader can visit, or gives None if it reads a stream."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return None
    sampler: Any = loader.sampler
    if type(loader.batch_sampler) is BatchSampler:
        sampler = loader.batch_sampler.sampler
    else:
        sampler = itertools.chain.from_iterable(loader.batch_sampler)
    if type(sampler) in (SequentialSampler, RandomSampler):
        return list(range(len(sampler.data_source)))
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero().flatten().tolist()
    if isinstance(sampler, SubsetRandomSampler):
        sampler = sampler.indices
    # A sampler without a length may never end.
    limit = len(sampler) if isinstance(sampler, Sized) else len(loader.dataset)  # type: ignore[arg-type]
    indices = itertools.islice(sampler, limit)
    return sorted({each.item() if hasattr(each, "item") else each for each in indices})
