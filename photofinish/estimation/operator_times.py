"""Times each distinct operator of a trace by itself on the real device, in a worker."""

import contextlib
import functools
import pickle
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from photofinish.errors import one_line
from photofinish.estimation.operators import Shape, by_name, is_attention
from photofinish.estimation.roofline import Cost
from photofinish.measure.splits import burst

BURSTS, MAX_CALLS, BURST_MS = 3, 20, 4.0
# Several workers share the GPU while they warm up, so none may keep more unused memory than this.
MAX_IDLE_BYTES = 2**32


def costs_of(calls: Iterable[bytes], device: str, threads: int) -> dict[bytes, Cost | str]:
    """Returns each operator's cost, or the reason why it cannot be run."""
    torch.set_num_threads(threads)
    target = _selected(device)
    costs: dict[bytes, Cost | str] = {}
    for call in calls:
        try:
            costs[call] = _cost(_runnable(call, target), target)
        except (RuntimeError, IndexError) as error:
            costs[call] = (
                f"{pickle.loads(call)[0]} cannot be run by itself ({one_line(error, 120)})"
            )
    return costs


def warm(calls: Iterable[bytes], device: str) -> None:
    """Runs each operator once, so that the libraries have chosen and compiled its kernels."""
    torch.set_num_threads(1)
    target = _selected(device)
    for call in calls:
        # Timing the operator will say why it fails.
        with contextlib.suppress(RuntimeError, IndexError):
            _runnable(call, target)()
        if torch.cuda.memory_reserved() > MAX_IDLE_BYTES:
            torch.cuda.empty_cache()
    torch.cuda.empty_cache()


def transfer_gb_s(device: str) -> float:
    """Measures how fast pinned memory is copied to a GPU, as a training step's batch is."""
    target = _selected(device)
    batch = torch.ones(2**26, dtype=torch.uint8).pin_memory()
    cost = _cost(functools.partial(batch.to, target, non_blocking=True), target)
    return batch.nbytes / cost.device_ms / 1e6


def _selected(device: str) -> torch.device:
    target = torch.device(device)
    if target.type == "cuda":
        torch.cuda.set_device(target.index or 0)
    return target


def _runnable(call: bytes, device: torch.device) -> Callable[[], object]:
    name, arguments, arithmetic = pickle.loads(call)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = arithmetic == "tf32"
    func: Any = functools.reduce(getattr, name.split("."), torch.ops)
    args, kwargs = tree_map(functools.partial(_real, device=device), arguments)
    if not is_attention(func):
        return functools.partial(func, *args, **kwargs)
    # Attention's backward pass needs results of a forward pass, and the device picks the kernel.
    given, backward = by_name(func, args, kwargs), "backward" in name
    query, key, value = parts = [
        given[n].requires_grad_(backward) for n in ("query", "key", "value")
    ]
    forward = functools.partial(
        functional.scaled_dot_product_attention,
        *(query, key, value),
        given.get("attn_bias", given.get("attn_mask")),
        given.get("dropout_p", 0.0),
        given.get("is_causal", False),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    if not backward:
        return forward
    return functools.partial(torch.autograd.grad, forward(), parts, args[0], retain_graph=True)


def _real(item: Any, device: torch.device) -> Any:
    if isinstance(item, torch.device) and item.type == device.type:
        return device
    if not isinstance(item, Shape):
        return item
    span = 1 + sum((size - 1) * stride for size, stride in zip(item.size, item.stride, strict=True))
    storage = torch.zeros(max(span, 0), dtype=item.dtype, device="cpu" if item.on_host else device)
    tensor: Tensor = storage.as_strided(item.size, item.stride)
    if item.dtype.is_floating_point:
        # Zeros would draw less power than real values, and so run faster.
        storage.uniform_(0.01, 1)
    elif item.value is not None and 0 not in item.stride:
        tensor.copy_(torch.tensor(item.value, dtype=item.dtype).view(item.size))
    return tensor


def _cost(run: Callable[[], object], device: torch.device) -> Cost:
    run()
    trial = Cost(*burst(run, 1, 1.0, device))
    calls = min(max(int(BURST_MS / max(trial)), 1), MAX_CALLS)
    bursts = [burst(run, calls, 2 * calls * trial.host_ms, device) for _ in range(BURSTS)]
    host_ms, device_ms = map(statistics.median, zip(*bursts, strict=True))
    return Cost(host_ms if device.type == "cuda" else 0.0, device_ms)
