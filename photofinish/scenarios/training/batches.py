"""What a model is trained on, as batches on the host."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from photofinish.measure.clock import ROTATED_BATCHES

# The named inputs, and the targets or None.
Batch = tuple[dict[str, Tensor], Any]
DISTINCT_EXAMPLES = 32
ENDLESS = 2**48


@dataclass(frozen=True)
class Data:
    """`ready` data has no loader: its batches are made before the first step."""

    dataset: Any
    collate: Callable[[Sequence[Any]], Batch]
    ready: bool = False

    def first(self, size: int) -> Batch:
        """The same in every worker, whatever the dataset does at random."""
        torch.manual_seed(0)
        if self.ready:
            return repeated(next(self._loaded(min(size, DISTINCT_EXAMPLES))), size)
        return next(self._loaded(size))

    def stream(self, size: int, workers: int, pinned: bool, seed: int = 0) -> Iterator[Batch]:
        if not self.ready:
            return self._loaded(size, seed, num_workers=workers, pin_memory=pinned)
        few = itertools.islice(self._loaded(min(size, DISTINCT_EXAMPLES), seed), ROTATED_BATCHES)
        batches = [repeated(batch, size) for batch in few]
        return itertools.cycle(
            tree_map_only(Tensor, Tensor.pin_memory, batches) if pinned else batches
        )

    def _loaded(self, size: int, seed: int = 0, **options: Any) -> Iterator[Batch]:
        """One pass with no end, so that no epoch's start falls into a round."""
        dataset = self.dataset
        if isinstance(dataset, IterableDataset):
            dataset = _Again(dataset)
        else:
            order = torch.Generator().manual_seed(seed)
            options["sampler"] = RandomSampler(dataset, num_samples=ENDLESS, generator=order)
        if options.get("num_workers"):
            options["multiprocessing_context"] = "fork"
        return iter(DataLoader(dataset, size, collate_fn=self.collate, **options))


def repeated(batch: Any, size: int) -> Any:
    """Its examples over and over, up to `size`."""
    return tree_map_only(Tensor, lambda each: each[torch.arange(size) % len(each)], batch)


class _Again(IterableDataset[Any]):
    def __init__(self, dataset: IterableDataset[Any]) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        while first := list(itertools.islice(examples := iter(self._dataset), 1)):
            yield from itertools.chain(first, examples)
