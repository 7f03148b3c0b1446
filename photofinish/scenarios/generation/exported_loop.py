"""Runs a converted model inside an export, which holds a copy of this file and of its imports."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from photofinish.interfaces import Choose, Step
from photofinish.loading.language_config import context_of
from photofinish.scenarios.generation.lengths import Lengths
from photofinish.scenarios.generation.loops import GenerateLoop, Run, padded
from photofinish.scenarios.generation.static_loop import StaticLoop, Stepper

Tokens = Iterator[list[int]]


class _Abandoned(Exception):
    """Ends a call of `generate` whose tokens nobody reads."""


@dataclass(kw_only=True)
class LoopSession:
    """The `Session` of a row that ran in one of photofinish's loops.

    A static loop starts at the sizes that were measured, and is made again for a larger request.
    """

    model: Any
    stepper: Stepper | None
    compile: Callable[[torch.nn.Module], object] | None
    replay: Callable[[Step], Step] | None
    batch_size: int
    lengths: Lengths
    buckets: list[int]
    loop: StaticLoop | None = None

    @torch.no_grad()
    def stream(
        self, prompts: Sequence[Sequence[int]], count: int, choose: Choose | None = None
    ) -> Tokens:
        loop = self._loop_for(len(prompts), max(map(len, prompts)), count)
        is_static = isinstance(loop, StaticLoop)
        fillers = [prompts[0][:1]] * (self.batch_size - len(prompts) if is_static else 0)
        ids, lengths = padded([*prompts, *fillers], self.model.device)
        if choose or self.lengths.beams > 1:
            steps = _all_at_once(loop.request(ids, lengths, forced=True), count, choose)
        elif isinstance(loop, StaticLoop):
            steps = _on_the_host(loop.stream(ids, lengths, count))
        else:
            steps = _from_a_thread(loop.request(ids, lengths), count)
        yield from (tokens[: len(prompts)] for tokens in steps)

    def _loop_for(self, size: int, width: int, count: int) -> StaticLoop | GenerateLoop:
        if self.stepper is None:
            return GenerateLoop(self.model, self.lengths.beams)
        while self.buckets[-1] < width:
            self.buckets, self.loop = [*self.buckets, 2 * self.buckets[-1]], None
        while self.lengths.new_tokens < count:
            doubled = 2 * self.lengths.new_tokens
            self.lengths, self.loop = replace(self.lengths, new_tokens=doubled), None
        if self.loop is None or size > self.batch_size:
            self.batch_size = max(size, self.batch_size)
            self.loop = self._static_loop(self.stepper)
        return self.loop

    def _static_loop(self, stepper: Stepper) -> StaticLoop:
        # A model with learned positions has none past its context.
        context = context_of(self.model.config) or self.buckets[-1]
        widths = [min(each, context) for each in self.buckets]
        lengths = replace(self.lengths, prompt_tokens=widths[-1])
        is_fixed = self.compile or self.replay
        loop = StaticLoop(stepper, self.batch_size, lengths, widths if is_fixed else ())
        loop.warm_up()
        if self.replay:
            loop.replay_with(self.replay)
        return loop


def open_session(file: Path, threads: int, device: str) -> LoopSession:
    torch.set_num_threads(threads)
    session: LoopSession = torch.load(file, map_location=device, weights_only=False)
    if session.stepper and session.compile:
        for block in session.stepper.blocks:
            session.compile(block)
    return session


def _all_at_once(run: Run, count: int, choose: Choose | None) -> Tokens:
    """Yields tokens only when all are made, since a beam search may change the earlier ones."""
    chosen: list[list[int]] = []

    def on_token(logits: Tensor) -> Tensor | None:
        if choose is None:
            return None
        chosen.append(list(choose(logits.float().cpu().numpy())))
        return torch.tensor(chosen[-1], device=logits.device)

    tokens = run(count, on_token)
    yield from chosen or tokens.T.tolist()


def _on_the_host(steps: Iterator[Tensor]) -> Tokens:
    """Reads each step's tokens. A GPU is given its next step first, so that it never waits."""
    pending: list[tuple[Tensor, torch.cuda.Event]] = []
    for tokens in steps:
        if not tokens.is_cuda:
            yield tokens.tolist()
            continue
        pending.append((tokens.to("cpu", non_blocking=True), torch.cuda.Event()))
        pending[-1][1].record()
        if len(pending) > 1:
            yield _arrived(*pending.pop(0))
    yield from (_arrived(*each) for each in pending)


def _arrived(tokens: Tensor, copied: torch.cuda.Event) -> list[int]:
    copied.synchronize()
    return tokens.tolist()


def _from_a_thread(run: Run, count: int) -> Tokens:
    """Yields the tokens of Transformers' `generate`, which returns only when it has made all."""
    made: queue.SimpleQueue[list[int] | Exception] = queue.SimpleQueue()
    abandoned = threading.Event()

    def on_token(logits: Tensor) -> None:
        if abandoned.is_set():
            raise _Abandoned
        made.put(logits.argmax(1).tolist())

    def generate() -> None:
        try:
            run(count, on_token)
        except Exception as error:
            made.put(error)

    (thread := threading.Thread(target=generate, daemon=True)).start()
    try:
        for _ in range(count):
            if isinstance(tokens := made.get(), Exception):
                raise tokens
            yield tokens
    finally:
        abandoned.set()
        thread.join()
