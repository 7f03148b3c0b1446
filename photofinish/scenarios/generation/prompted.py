"""Runs a generation row on the user's own prompts, which keep their lengths."""

import itertools
import json
import statistics
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from photofinish.measure import clock
from photofinish.measure.jobs import Timed
from photofinish.scenarios.generation.figures import EveryRequest
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.generation.loops import Run, padded
from photofinish.scenarios.generation.specs import MAX_REQUESTS, PROMPTS_FILE, RowSpec
from photofinish.scenarios.generation.workload import Generation
from photofinish.scenarios.request_sizes import batch_at, bucket_lengths, spread_requests

# The rounds time a few whole requests. Percentiles take them all, each cut to this many tokens.
TOKENS_OF_EACH = 8

Prompts = list[list[int]]


class Requests:
    """The prompts in batches. `timed` has those that rows time, and `buckets` their widths."""

    def __init__(self, spec: RowSpec) -> None:
        self._prompts: Prompts = json.loads((spec.prepared.folder / PROMPTS_FILE).read_bytes())
        self._size, lengths = spec.batch_size, list(map(len, self._prompts))
        order = spread_requests(len(lengths), self._size, lambda b: max(lengths[i] for i in b))
        self.timed = [[self._prompts[i] for i in batch] for batch in order[:MAX_REQUESTS]]
        self.buckets = bucket_lengths([max(map(len, each)) for each in self.timed], max(lengths))
        self.largest_batch = lengths.index(max(lengths)) // self._size
        self.mean_tokens = round(statistics.mean(lengths))

    def batch(self, index: int) -> Prompts:
        return [self._prompts[each] for each in batch_at(index, self._size, len(self._prompts))]


class PromptedGeneration(Generation):
    def __init__(self, spec: RowSpec, artifact: Path) -> None:
        self._requests = Requests(spec)
        self.largest_batch = self._requests.largest_batch
        self._runs: list[Run] = []
        super().__init__(spec, artifact, self._requests.buckets)

    def _work(self, lengths: Lengths) -> dict[str, int | None]:
        typical = super()._work(replace(lengths, prompt_tokens=self._requests.mean_tokens))
        return typical | {"prefill_flops": None}

    def _prompts(self, index: int) -> tuple[Tensor, Tensor]:
        return padded(self._requests.batch(index), self._device)

    def stage_requests(self, count: int | None = None) -> None:
        loop, timed = self._loop(self._spec.lengths), self._requests.timed[:count]
        self._runs = [loop.request(*padded(each, self._device)) for each in timed]
        self.seek(0)

    def seek(self, request: int) -> None:
        first = request % len(self._runs)
        self._staged = itertools.cycle(self._runs[first:] + self._runs[:first])

    def every_request(self, limit_s: float) -> EveryRequest:
        """Times the first tokens of every request, or of an even sample if time runs out."""
        whole, self._count = self._count, min(self._count, TOKENS_OF_EACH)
        self.seek(-1)
        clock.time_calls(self, 1)
        calls_ms: list[float] = []
        while len(calls_ms) < len(self._runs) and sum(calls_ms) < limit_s * 1e3:
            calls_ms += clock.time_calls(self, 1)
        self._count, count = whole, len(calls_ms)
        tokens = sum(len(prompt) for each in self._requests.timed[:count] for prompt in each)
        return EveryRequest(Timed([calls_ms], [self.splits.take()[-count:]]), tokens)
