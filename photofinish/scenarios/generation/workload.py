"""Runs a generation row inside its worker. A step is one request: prefill, then each new token."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from photofinish.interfaces import Decoding
from photofinish.loading.language_models import DTYPES, load_model
from photofinish.measure.clock import Outputs
from photofinish.measure.memory import forget_peaks
from photofinish.measure.profiling import marked
from photofinish.measure.splits import Splits
from photofinish.scenarios.generation import scoring
from photofinish.scenarios.generation.conversion import ConvertedModel
from photofinish.scenarios.generation.engines import EngineLoop, engine_of
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.generation.loops import Loop, Run
from photofinish.scenarios.generation.specs import (
    CALIBRATION_FILE,
    TOKENIZER_FOLDER,
    TOKENS_FILE,
    RowSpec,
)
from photofinish.scenarios.generation.variants import decoding_of
from photofinish.scenarios.variants import variant_of

PROFILED_TOKENS = 8
STAND_IN_SEQUENCES = 8
SAMPLE_SEQUENCES = 4


def device_of(spec: RowSpec) -> torch.device:
    on_gpu = spec.device != "cpu"
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def convert(spec: RowSpec, decoding: Decoding) -> ConvertedModel:
    prepared, file = spec.prepared, spec.prepared.folder / CALIBRATION_FILE
    model = load_model(prepared.source, DTYPES[decoding.loads], device_of(spec))
    text = np.load(file).tolist() if file.exists() else []
    return ConvertedModel(
        model, decoding, prepared.calibration, None if prepared.source.random_weights else text
    )


def text_of(spec: RowSpec) -> Tensor:
    return torch.from_numpy(np.load(spec.prepared.folder / TOKENS_FILE))


def excerpt_prompts(text: Tensor, spec: RowSpec, index: int) -> Tensor:
    """Cuts a batch of prompts of the full length from the text."""
    sequences = torch.arange(spec.batch_size) + index * spec.batch_size
    return scoring.excerpts(text, sequences, spec.lengths.prompt_tokens)


class Generation:
    """Runs a converted model or an engine. A static loop may pad its prompts to `buckets`."""

    scored_batches = 1

    def __init__(self, spec: RowSpec, artifact: Path, buckets: Sequence[int] = ()) -> None:
        self._spec, self._device, self._buckets = spec, device_of(spec), buckets
        backend, self._variant = variant_of(spec.variant, spec.prepared.candidates)
        self._runtime: ConvertedModel | EngineLoop
        if backend.engine:
            # PyTorch only scores here, and its idle threads would spin on the engine's cores.
            torch.set_num_threads(1)
            engine, target = engine_of(spec)
            self._runtime = EngineLoop(engine.load(artifact, replace(target, device=self._device)))
            forget_peaks(self._device)
        else:
            self._runtime = convert(spec, decoding_of(spec.variant, self._device))
        self._text = text_of(spec)
        self._count = spec.lengths.new_tokens
        self._loops: dict[tuple[Lengths, int], Loop] = {}
        self._loop(spec.lengths)
        self._kv_bytes = 0
        self._facts: dict[str, Any] = {}
        self.splits = Splits(self._device)

    @property
    def ran(self) -> dict[str, Any]:
        facts = {"precision": self._variant.precision, **self._runtime.ran, **self._facts}
        return facts | {"kv_cache_bytes": self._kv_bytes, **self._work(self._spec.lengths)}

    def _work(self, lengths: Lengths) -> dict[str, int | None]:
        """Counts the work of a request, which is known only for a model of PyTorch."""
        if isinstance(self._runtime, EngineLoop):
            return {"prefill_flops": None, "bytes_per_step": None}
        found, sizes, size = (
            self._runtime.inspection,
            self._runtime.weight_sizes,
            self._spec.batch_size,
        )
        return {
            "prefill_flops": found.prefill_flops(size, lengths),
            "bytes_per_step": found.bytes_per_step(size, lengths, sizes, self._kv_bytes),
        }

    def stage(self, batches: Iterable[int]) -> None:
        """Stages prompts. The cache holds one batch, so decode alone uses only the first."""
        lengths = self._spec.lengths
        alone = lengths.phase == "decode"
        self._staged: Iterator[Run] = iter(())
        prompts = map(self._prompts, itertools.islice(batches, 1 if alone else None))
        self._staged = itertools.cycle([self._loop(lengths).request(*e, alone) for e in prompts])

    def _prompts(self, index: int) -> tuple[Tensor, Tensor]:
        ids = excerpt_prompts(self._text, self._spec, index).to(self._device)
        return ids, torch.full_like(ids[:, 0], ids.shape[1])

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
        self._facts["sample"] = self._sample(tokens[:SAMPLE_SEQUENCES].tolist())
        gap = torch.zeros(1)
        if isinstance(loop, EngineLoop):
            gap[0] = scoring.largest_gap(loop, *self._prompts(0), self._tokens)
        sizes = spec.batch_size, spec.lengths.prompt_tokens, spec.lengths.new_tokens
        padded = scoring.force_padded(loop, self._text, *sizes, self._device)
        guesses = padded.guesses[: scoring.MAX_CHECKED].flatten()
        of_text = guesses, torch.empty(0), torch.empty(0)
        del loop
        if spec.prepared.windows:
            scores = self._score_text()
            of_text = scores.guesses, scores.losses, scores.logits
        return [each.numpy() for each in (tokens, padded.logits, *of_text, gap)]

    def _sample(self, tokens: list[list[int]]) -> dict[str, Any]:
        """Returns the fields of the row's `Sample`."""
        prepared, (ids, lengths) = self._spec.prepared, self._prompts(0)
        if prepared.source.random_weights:
            return {"tokens": tokens}
        tokenizer = AutoTokenizer.from_pretrained(
            prepared.folder / TOKENIZER_FOLDER, trust_remote_code=prepared.source.trust_remote_code
        )
        text = list(itertools.takewhile(lambda token: token not in prepared.end_tokens, tokens[0]))
        prompt = ids[0, : lengths[0]].tolist()
        decoded = tokenizer.batch_decode([prompt, text], skip_special_tokens=True)
        return {"tokens": tokens, "prompt": decoded[0], "text": decoded[1]}

    def _score_text(self) -> scoring.TextScores:
        """Scores the text's windows, which for a causal baseline takes one forward pass each.

        A causal model is given the first token of each window, and an encoder its first half.
        """
        spec, prepared, lengths = self._spec, self._spec.prepared, self._spec.lengths
        width, vocabulary = prepared.window, prepared.vocabulary_size
        given = width // 2 if prepared.params["encoder_decoder"] else 1
        windows = self._text[: prepared.windows * width].view(-1, width).to(self._device)
        is_baseline = spec.variant == prepared.baselines[spec.device].variant
        if is_baseline and given == 1 and isinstance(self._runtime, ConvertedModel):
            model = self._runtime.model
            if scoring.scores_whole_windows(model, self._loop(lengths), windows, vocabulary):
                self._facts["scored_in"] = "whole windows"
                return scoring.whole_windows(model, windows, vocabulary)
        size = spec.batch_size
        room = lengths.new_tokens + (lengths.prompt_tokens - 1 if given == 1 else 0)
        if lengths.new_tokens == 1 or lengths.prompt_tokens < given or room < width - given:
            # The timed cache is too short for a window, so a longer one stands in for a while.
            self._staged = iter(())
            lengths = replace(lengths, prompt_tokens=given, new_tokens=width - given)
            size = min(size, len(windows), STAND_IN_SEQUENCES)
        return scoring.force_windows(self._loop(lengths, size), windows, size, given, vocabulary)

    def _loop(self, lengths: Lengths, batch_size: int | None = None) -> Loop:
        if isinstance(self._runtime, EngineLoop):
            return self._runtime
        size = batch_size or self._spec.batch_size
        if (lengths, size) not in self._loops:
            self._loops.clear()
            buckets = self._buckets if lengths == self._spec.lengths else ()
            self._loops[lengths, size] = self._runtime.loop(size, lengths, buckets)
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
