"""Supplies the training data as batches on the host."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from photofinish.measure.clock import ROTATED_BATCHES

# A batch holds the named inputs, and the targets or None.
Batch = tuple[dict[str, Tensor], Any]
DISTINCT_EXAMPLES = 32
ENDLESS = 2**48


@dataclass(frozen=True)
class Data:
    """A dataset and its collate function.

    Data that is `ready` has no loader, since its batches are made before the first step.
    """

    dataset: Any
    collate: Callable[[Sequence[Any]], Batch]
    ready: bool = False

    def first(self, size: int) -> Batch:
        """Returns the first batch, which is the same in every worker even for a random dataset."""
        torch.manual_seed(0)
        if self.ready:
            return repeated(next(self._endless_loader(min(size, DISTINCT_EXAMPLES))), size)
        return next(self._endless_loader(size))

    def stream(self, size: int, workers: int, pinned: bool, seed: int = 0) -> Iterator[Batch]:
        """Returns the endless stream of batches that is timed."""
        if not self.ready:
            return self._endless_loader(size, seed, num_workers=workers, pin_memory=pinned)
        few = itertools.islice(
            self._endless_loader(min(size, DISTINCT_EXAMPLES), seed), ROTATED_BATCHES
        )
        batches = [repeated(batch, size) for batch in few]
        return itertools.cycle(
            tree_map_only(Tensor, Tensor.pin_memory, batches) if pinned else batches
        )

    def _endless_loader(self, size: int, seed: int = 0, **options: Any) -> Iterator[Batch]:
        """Starts one endless pass, so that the start of an epoch never falls into a round."""
        dataset = self.dataset
        if isinstance(dataset, IterableDataset):
            dataset = _Endless(dataset)
        else:
            order = torch.Generator().manual_seed(seed)
            options["sampler"] = RandomSampler(dataset, num_samples=ENDLESS, generator=order)
        if options.get("num_workers"):
            options["multiprocessing_context"] = "fork"
        return iter(DataLoader(dataset, size, collate_fn=self.collate, **options))


def repeated(batch: Any, size: int) -> Any:
    """Repeats a batch's examples until there are `size` of them."""
    return tree_map_only(Tensor, lambda each: each[torch.arange(size) % len(each)], batch)


class _Endless(IterableDataset[Any]):
    def __init__(self, dataset: IterableDataset[Any]) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        while first := list(itertools.islice(examples := iter(self._dataset), 1)):
            yield from itertools.chain(first, examples)
