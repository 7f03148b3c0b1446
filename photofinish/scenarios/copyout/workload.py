"""Runs a copy-out row inside its worker, with one of the ways to copy."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from photofinish.measure.clock import Outputs
from photofinish.measure.splits import burst
from photofinish.scenarios.copyout.layouts import CEILING, Layout

EXTRA_MS, MAX_EXTRA_CALLS = 50.0, 50
Method = Callable[[], object]


@contextlib.contextmanager
def open_workload(layout: Layout, method: str, device: str, _: Path) -> Iterator["CopyOut"]:
    yield CopyOut(layout, method, torch.device(device))


class CopyOut:
    """Copies a gathered buffer out into one tensor for each parameter.

    As in FSDP, the buffer has the parameters' type if they all share one, and otherwise holds
    bytes.
    """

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
        """Zeroes the outputs, so that no earlier call can make a method look right."""
        for output in self._outputs:
            output.zero_()

    def outputs(self) -> Outputs:
        """Tells for each output whether every byte of it is right."""
        return [np.array(list(map(torch.equal, self._outputs, self._flat.split(self._sizes, 1))))]

    def extra_figures(self) -> tuple[float, float] | None:
        """Returns the time until a call returns, and the GPU's time once all is launched."""
        if self._device.type == "cpu":
            return None
        once = functools.partial(burst, self.step, 1, device=self._device)
        calls = range(min(math.ceil(EXTRA_MS / max(once(0))), MAX_EXTRA_CALLS))
        cpu_ms = statistics.median(once(0)[0] for _ in calls)
        return cpu_ms, statistics.median(once(1.2 * cpu_ms + 0.2)[1] for _ in calls)


def method_for(name: str, flat: Tensor, outputs: list[Tensor]) -> Method:
    """Returns the named way to copy out. `flat` and each output have a row for each rank.

    Views are made in each call, since FSDP gathers into a new buffer every time.
    """
    sizes = [each.shape[1] for each in outputs]

    def per_parameter() -> None:
        for output, gathered in zip(outputs, flat.split(sizes, 1), strict=True):
            output.copy_(gathered)

    def split_cat() -> None:
        pieces = flat.view(-1).split(sizes * len(flat))
        for index, output in enumerate(outputs):
            torch.cat(pieces[index :: len(outputs)], out=output.view(-1))

    def foreach() -> None:
        by_rank = zip(*(each.unbind() for each in outputs), strict=True)
        targets = [piece for pieces in by_rank for piece in pieces]
        torch._foreach_copy_(targets, flat.view(-1).split(sizes * len(flat)))

    if name == "triton":
        from photofinish.scenarios.copyout.kernel import OneLaunch

        launch = OneLaunch()
        return lambda: launch(flat, outputs)
    return {
        "plain-copy": lambda: outputs[0].copy_(flat),
        "per-parameter": per_parameter,
        "split-cat": split_cat,
        "foreach": foreach,
        "fused": lambda: torch.split_with_sizes_copy(flat, sizes, dim=1, out=outputs),
    }[name]
