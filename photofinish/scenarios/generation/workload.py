"""Runs a generation row inside its worker. A step is one request: prefill, then each new token."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from photofinish import registry
from photofinish.loading.language_models import DTYPES, load_model
from photofinish.measure.clock import Outputs
from photofinish.measure.profiling import marked
from photofinish.measure.splits import Splits
from photofinish.scenarios.generation import scoring
from photofinish.scenarios.generation.engine import Engine
from photofinish.scenarios.generation.loops import Loop, Run
from photofinish.scenarios.generation.specs import Lengths, RowSpec
from photofinish.scenarios.generation.variants import decoding_of

PROFILED_TOKENS = 8
STAND_IN_SEQUENCES = 8


@contextlib.contextmanager
def open_workload(spec: RowSpec, artifact: Path) -> Iterator["Generation"]:
    os.chdir(spec.prepared.source.folder)
    with torch.no_grad():
        yield Generation(spec)


class Generation:
    scored_batches = 1

    def __init__(self, spec: RowSpec) -> None:
        self._spec, self._device = spec, torch.device(spec.device)
        if self._device.type == "cuda":
            self._device = torch.device("cuda", torch.cuda.current_device())
        prepared, decoding = spec.prepared, decoding_of(spec.variant, self._device)
        model = load_model(prepared.source, DTYPES[decoding.loads], self._device)
        self._engine = Engine(model, decoding, prepared.calibration)
        self._text = torch.from_numpy(np.load(prepared.tokens_file))
        self._count = spec.lengths.new_tokens
        self._loops: dict[tuple[Lengths, int], Loop] = {}
        self._loop(spec.lengths)
        self._kv_bytes = 0
        self.splits = Splits(self._device)

    @property
    def ran(self) -> dict[str, Any]:
        spec, found = self._spec, self._engine.inspection
        work = spec.batch_size, spec.lengths
        return {
            "precision": registry.variants()[spec.variant][1].precision,
            **self._engine.ran,
            "kv_cache_bytes": self._kv_bytes,
            "prefill_flops": found.prefill_flops(*work),
            "bytes_per_step": found.bytes_per_step(
                *work, self._engine.weight_sizes, self._kv_bytes
            ),
        }

    def stage(self, batches: Iterable[int]) -> None:
        """Stages prompts. The cache holds one batch, so decode alone uses only the first."""
        spec, lengths = self._spec, self._spec.lengths
        alone, size = lengths.phase == "decode", spec.batch_size
        self._staged: Iterator[Run] = iter(())
        full = torch.full((size,), lengths.prompt_tokens, device=self._device)
        staged = []
        for index in itertools.islice(batches, 1 if alone else None):
            ids = scoring.excerpts(self._text, torch.arange(size) + index * size, int(full[0]))
            staged.append(self._loop(lengths).request(ids.to(self._device), full, alone))
        self._staged = itertools.cycle(staged)

    def step(self) -> None:
        run = next(self._staged)
        self.splits.begin()
        with contextlib.closing(ranges := self._ranges()):
            next(ranges)

            def on_token(_: Tensor) -> None:
                self.splits.mark()
                next(ranges, None)

            self._tokens = run(self._count, on_token)

    def wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def shorten(self) -> None:
        self._count = min(self._count, PROFILED_TOKENS)

    def outputs(self) -> Outputs:
        """Returns the outputs in the order of `quality.Answers`."""
        spec, loop = self._spec, self._loop(self._spec.lengths)
        tokens = self._tokens[: scoring.MAX_CHECKED].cpu().clone()
        if (made := len(self.splits.take()[-1]) + 1) != self._count:
            raise ValueError(f"it made {made} tokens, and {self._count} were asked for")
        self._kv_bytes = loop.kv_bytes
        sizes = spec.batch_size, spec.lengths.prompt_tokens, spec.lengths.new_tokens
        padded = scoring.force_padded(loop, self._text, *sizes, self._device)
        losses, guesses = torch.empty(0), padded.guesses[: scoring.MAX_CHECKED].flatten()
        del loop
        if spec.prepared.windows:
            losses, guesses = self._score_text()
        return [each.numpy() for each in (tokens, padded.logits, guesses, losses)]

    def _score_text(self) -> tuple[Tensor, Tensor]:
        """Returns the losses and guesses for the text's windows.

        A causal model is given the first token of each window, and an encoder its first half.
        """
        prepared, lengths = self._spec.prepared, self._spec.lengths
        width = prepared.window
        given = width // 2 if self._engine.inspection.encoder_decoder else 1
        windows = self._text[: prepared.windows * width].view(-1, width)
        size = self._spec.batch_size
        room = lengths.new_tokens + (lengths.prompt_tokens - 1 if given == 1 else 0)
        if lengths.new_tokens == 1 or lengths.prompt_tokens < given or room < width - given:
            # The timed cache is too short for a window, so a longer one stands in for a while.
            self._staged = iter(())
            lengths = replace(lengths, prompt_tokens=given, new_tokens=width - given)
            size = min(size, len(windows), STAND_IN_SEQUENCES)
        loop = self._loop(lengths, size)
        return scoring.force_windows(loop, windows, size, given, self._device)

    def _loop(self, lengths: Lengths, batch_size: int | None = None) -> Loop:
        size = batch_size or self._spec.batch_size
        if (lengths, size) not in self._loops:
            self._loops.clear()
            self._loops[lengths, size] = self._engine.loop(size, lengths)
        return self._loops[lengths, size]

    def _ranges(self) -> Any:
        """Holds a profiler's range open for one token, and moves on when it is advanced."""
        prefills = self._spec.lengths.phase != "decode"
        if prefills:
            with marked("prefill"):
                yield
        if self._count > prefills:
            with marked("decode"):
                for _ in range(self._count - prefills):
                    with marked("token"):
                        yield
