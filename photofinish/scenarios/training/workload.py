"""Runs a training row inside its worker: a few checked steps, then the stream that is timed."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from photofinish.measure.clock import Outputs
from photofinish.measure.memory import forget_peaks
from photofinish.measure.profiling import marked
from photofinish.measure.splits import Splits
from photofinish.scenarios.training.batches import Batch
from photofinish.scenarios.training.figures import CHECKED_STEPS
from photofinish.scenarios.training.prepare import stored
from photofinish.scenarios.training.specs import RowSpec
from photofinish.scenarios.training.step import Trainer

# Loss scaling starts at 2^16 and halves with each step that it has to skip.
MAX_SKIPPED_STEPS = 24
NOISE_DRAWS = 3
# A loader holds this many batches ready for each of its workers.
PREFETCHED = 2


@contextlib.contextmanager
def open_workload(spec: RowSpec, artifact: Path) -> Iterator["Training"]:
    yield Training(spec)


class Training:
    """The training workload. In the stream, the host stays a step ahead of a GPU, as usual."""

    scored_batches = CHECKED_STEPS

    def __init__(self, spec: RowSpec, rank: int = 0) -> None:
        self._spec, self._device, self._rank = spec, torch.device(spec.device), rank
        self._on_gpu = self._device.type == "cuda"
        module, setup = stored(spec.prepared, spec.recipe, self._device)
        self._data, trial_batch_size = setup.data, spec.prepared.fixed_batch_size or 2
        self._trainer = Trainer(module, setup, spec.recipe, self._device, trial_batch_size)
        self._batches: Iterator[Batch] = iter(())
        self._ends: list[torch.cuda.Event] = []
        self._checked, self._streaming = 0, False
        self._scale = self._trainer.scaler.get_scale()
        self.splits = Splits(self._device)
        self.steps_per_call = 1
        self.lead_in = 2 if self._on_gpu else 0

    @property
    def ran(self) -> dict[str, Any]:
        return self._trainer.ran

    def stage(self, batches: Iterable[int]) -> None:
        """Repeats one batch, on which the loss has to change as the baseline's does."""
        if not self._checked:
            self._batches = itertools.repeat(self._data.first(self._spec.batch_size))

    def stream(self) -> None:
        """Starts the loader. Its workers deliver in bursts, so a call takes a batch from each."""
        workers = self._spec.recipe.workers
        self._batches = self._data.stream(self._spec.batch_size, workers, self._on_gpu, self._rank)
        self._streaming, self.steps_per_call = True, max(workers, 1)
        for _ in range(PREFETCHED + 1 if workers else 0):
            self.step()

    def step(self) -> None:
        for _ in range(self.steps_per_call):
            self.splits.begin()
            self.splits.mark()
            self._loss = self._trainer.step(self._batches, self._phase)
            if self._on_gpu and self._streaming:
                self._ends = [*self._ends[-1:], self.splits.last]
        if not (self._streaming or self._checked):
            # Only the first step compiles and tries out kernels, and only it lacks optimizer state.
            forget_peaks(self._device)

    def wait(self) -> None:
        if not self._streaming:
            self.drain()
        elif len(self._ends) > 1:
            self._ends[0].synchronize()

    def drain(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def shorten(self) -> None:
        pass

    def outputs(self) -> Outputs:
        """Returns the loss and, after the last checked step, its noise from the model itself."""
        self._checked += 1
        for _ in range(MAX_SKIPPED_STEPS):
            before, self._scale = self._scale, self._trainer.scaler.get_scale()
            if self._scale >= before or not self._loss.isfinite():
                break
            self.step()
        loss = self._loss.item()
        recipe = self._spec.recipe
        wanted = self._checked == CHECKED_STEPS and not (recipe.compile or recipe.strategy)
        return [np.array([loss]), np.array([self._noise() if wanted else 0.0])]

    @torch.no_grad()
    def _noise(self) -> float:
        batch = self._trainer.moved(next(self._batches))
        return float(np.std([self._trainer.loss(batch).item() for _ in range(NOISE_DRAWS)], ddof=1))

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        with marked(name):
            yield
        self.splits.mark()
