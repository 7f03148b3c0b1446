"""Runs the layers of a Transformers encoder on a batch's real tokens alone, without its padding.

The tokens of all texts are packed into one row. Only attention has to know where each text begins.
The definitions in `EXPORTED` are pasted into exports, so they import what they need themselves.
"""

import bisect
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from photofinish import Target
from photofinish.interfaces import Inputs

from .._common.artifacts import call_on_copy, outputs_match
from .._common.cuda import Forward, Graph, autotune, own_stream

# A batch with fewer positions is bound by its kernel launches, so packing would only add to them.
MIN_POSITIONS = 2048
# FlashAttention needs this compute capability, and heads no wider than this, in multiples of 8.
MIN_CAPABILITY, MAX_HEAD_WIDTH = (8, 0), 256


def is_worth_packing(target: Target) -> bool:
    mask = target.example.get("attention_mask")
    if mask is None or not target.buckets or target.batch_size == 1:
        return False
    return (
        target.device.type == "cuda"
        and target.variant.precision != "fp32"
        and mask.numel() >= MIN_POSITIONS
        and torch.cuda.get_device_capability(target.device) >= MIN_CAPABILITY
    )


def can_be_packed(module: torch.nn.Module, example: Inputs) -> bool:
    """Return whether packing leaves an FP32 module's outputs the same at the real positions."""
    real = example["attention_mask"] != 0

    def check_heads(layers: torch.nn.Module, inputs: Any) -> None:
        for config in filter(None, (getattr(each, "config", None) for each in layers.modules())):
            width = config.hidden_size // config.num_attention_heads
            if width % 8 or width > MAX_HEAD_WIDTH:
                raise ValueError(f"FlashAttention does not take heads of width {width}")

    def at_real_positions(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [each[real] if each.shape[:2] == real.shape else each for each in outputs]

    def trial() -> list[torch.Tensor]:
        packed = Packed(copy.deepcopy(module), list(example))
        packed.stack.register_forward_pre_hook(check_heads)
        slots = {"slots": torch.arange(real.numel())}
        return at_real_positions(call_on_copy(packed, {**slots, **example}))

    return outputs_match(trial, lambda: at_real_positions(call_on_copy(module, example)))


@dataclass(frozen=True)
class Packing:
    """Where a batch's tokens lie in the packed row.

    `positions` has each slot's index in the flattened batch, and `slots` has each position's slot.
    Padding shares the slot of the token before it. `starts` has each text's first slot, and then
    the first slot that is left over.
    """

    positions: torch.Tensor
    slots: torch.Tensor
    starts: torch.Tensor


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Attend within each text. The CPU's form serves the trial in FP32."""
    if sliding_window is not None:
        raise ValueError("packed attention has no window")
    if query.is_cuda:
        from torch.nn.attention.varlen import varlen_attn

        starts, longest = packing.starts, packing.slots.shape[1]
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        mixed: Any = varlen_attn(query, key, value, starts, starts, longest, longest, scale=scaling)
        return mixed[None], None
    texts = torch.bucketize(torch.arange(query.shape[2]), packing.starts, right=True)
    mixed = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask=texts[:, None] == texts, scale=scaling
    )
    return mixed.transpose(1, 2), None


class PackedStack(torch.nn.Module):
    """All of an encoder's layers as one, which takes and gives a padded batch."""

    packing: Packing

    def __init__(self, layers: torch.nn.ModuleList) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        row = hidden.flatten(0, 1)[self.packing.positions][None]
        for layer in self.layers:
            row = layer(row, *args, **kwargs, packing=self.packing)
        return row[0][self.packing.slots]


class Packed(torch.nn.Module):
    """A module whose encoder is packed. It takes the row's slots, 0, 1, 2…, before its inputs."""

    def __init__(self, module: torch.nn.Module, names: Sequence[str]) -> None:
        from transformers import AttentionInterface
        from transformers.modeling_layers import GradientCheckpointingLayer

        super().__init__()
        ((name, layers),) = (
            (name, each)
            for name, each in module.named_modules()
            if isinstance(each, torch.nn.ModuleList)
            and any(isinstance(layer, GradientCheckpointingLayer) for layer in each)
        )
        AttentionInterface.register("packed", packed_attention)
        for each in module.modules():
            if config := getattr(each, "config", None):
                config._attn_implementation = "packed"
        self.module, self.stack = module, PackedStack(layers)
        self.mask_index = names.index("attention_mask")
        module.set_submodule(name, torch.nn.ModuleList([self.stack]))

    def forward(self, slots: torch.Tensor, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        mask = tensors[self.mask_index]
        # A graph for few tokens is captured on a batch that may have more, hence the limit.
        counts = (mask != 0).flatten().cumsum(0).clamp(max=slots.shape[0])
        by_text = counts.view_as(mask)
        self.stack.packing = Packing(
            positions=torch.searchsorted(counts, slots, right=True).clamp(max=mask.numel() - 1),
            slots=(by_text - 1).clamp(min=0),
            starts=torch.nn.functional.pad(by_text[:, -1], (1, 0)).int(),
        )
        return self.module(*tensors)


def slot_counts(positions: int) -> list[int]:
    """List the lengths of the packed row: whole tiles of 128, at most an eighth apart."""
    counts = [min(128, positions)]
    while counts[-1] < positions:
        counts.append(min(counts[-1] + max(counts[-1] // 1024, 1) * 128, positions))
    return counts


def capture_packed(forward: Forward, buffers: Inputs) -> Graph:
    """Capture a CUDA graph for each length of the row. A call replays the shortest that fits.

    The graphs share their memory and their outputs, and a compiler sees their sizes as free.
    """
    stream, pool, mask = own_stream(), torch.cuda.graph_pool_handle(), buffers["attention_mask"]
    counts = slot_counts(mask.numel())
    rows = [torch.arange(count, device=mask.device) for count in counts]
    for tensor in (*rows, *buffers.values()):
        torch._dynamo.maybe_mark_dynamic(tensor, tensor.dim() - 1)
    autotune(forward, [rows[-1], *buffers.values()])
    outputs = [each.clone() for each in forward(rows[-1], *buffers.values())]
    for slots in rows:
        forward(slots, *buffers.values())
    graphs = [torch.cuda.CUDAGraph() for _ in rows]
    for graph, slots in zip(graphs[::-1], rows[::-1], strict=True):
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            torch._foreach_copy_(outputs, list(forward(slots, *buffers.values())))

    def replay() -> None:
        graphs[bisect.bisect_left(counts, int(mask.count_nonzero()))].replay()

    return Graph((forward, rows), replay, buffers, outputs)


EXPORTED = (Packing, packed_attention, PackedStack, Packed, slot_counts, capture_packed)
