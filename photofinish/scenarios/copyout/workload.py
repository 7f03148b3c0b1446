"""A copy-out row inside its worker."""

import contextlib
import functools
import math
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from photofinish.measure.clock import Outputs
from photofinish.measure.splits import burst
from photofinish.scenarios.copyout.layouts import CEILING, Layout
from photofinish.scenarios.copyout.methods import method_for

SURVEY_MS, MAX_SURVEYED_CALLS = 50.0, 50


@contextlib.contextmanager
def open_workload(layout: Layout, method: str, device: str, _: Path) -> Iterator["CopyOut"]:
    yield CopyOut(layout, method, torch.device(device))


class CopyOut:
    """As in FSDP, the buffer has the parameters' type if they share one, and else holds bytes."""

    scored_batches = 1

    def __init__(self, layout: Layout, method: str, device: torch.device) -> None:
        self._device, world_size = device, layout.world_size
        names = {dtype for _, dtype in layout.shards}
        dtype = getattr(torch, name := names.pop() if len(names) == 1 else "uint8")
        self._sizes = [sum(layout.shard_bytes)] if method == CEILING else layout.shard_bytes
        words = torch.empty(layout.bytes // 8 + 1, dtype=torch.int64, device=device)
        self._flat = words.random_(-(2**63), None).view(torch.uint8)[: layout.bytes]
        self._flat = self._flat.view(world_size, -1)
        self._outputs = [self._flat.new_empty(world_size, size) for size in self._sizes]
        typed = [each.view(dtype) for each in self._outputs]
        self.step = method_for(method, self._flat.view(dtype), typed)
        self.wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
        self.ran: dict[str, Any] = {"buffer": name, "ceiling": method == CEILING}

    def stage(self, batches: Iterable[int]) -> None:
        """So that no earlier call can make a method look right."""
        for output in self._outputs:
            output.zero_()

    def outputs(self) -> Outputs:
        """For each, whether every byte is right."""
        return [np.array(list(map(torch.equal, self._outputs, self._flat.split(self._sizes, 1))))]

    def survey(self) -> tuple[float, float] | None:
        """The time until a call returns, and the GPU's for it once all is launched."""
        if self._device.type == "cpu":
            return None
        once = functools.partial(burst, self.step, 1, device=self._device)
        calls = range(min(math.ceil(SURVEY_MS / max(once(0))), MAX_SURVEYED_CALLS))
        cpu_ms = statistics.median(once(0)[0] for _ in calls)
        return cpu_ms, statistics.median(once(1.2 * cpu_ms + 0.2)[1] for _ in calls)
