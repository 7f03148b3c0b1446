"""Derives one rank's allocations under DDP or FSDP from those of a single device."""

import collections
import math
from collections.abc import Iterator
from dataclasses import replace

from photofinish.estimation.trace import Block, Trace


def on_one_rank(trace: Trace, strategy: str | None, world_size: int) -> list[Block]:
    if strategy == "fsdp":
        return list(_sharded(trace, world_size))
    if strategy == "ddp":
        # Gradients are copied into flat buckets, which stay allocated.
        buckets = sum(each.size for each in trace.blocks if each.category == "gradients")
        return [*trace.blocks, Block(size=buckets, category="gradients")]
    return trace.blocks


def _sharded(trace: Trace, world_size: int) -> Iterator[Block]:
    """Models `fully_shard`, with its defaults, on each repeated block and then on the model."""
    (start, _), (turn, end) = trace.spans["forward"], trace.spans["backward"]
    weights: collections.Counter[str] = collections.Counter()
    gradients: dict[str, list[Block]] = collections.defaultdict(list)
    for block in trace.blocks:
        if block.category == "gradients":
            gradients[block.unit].append(block)
        elif block.category in ("parameters", "optimizer") or block.born > end:
            weights[block.unit] += block.size * (block.category == "parameters")
            yield replace(block, size=math.ceil(block.size / world_size))
        else:
            yield block
    # Weights outside the blocks stay gathered from the first operator until backward ends.
    yield Block(size=weights.pop("", 0), category="parameters", born=start, died=end + 0.1)
    gathered = Block(size=max(weights.values(), default=0), category="parameters")
    reduced = {unit: max(each.born for each in own) for unit, own in gradients.items() if unit}
    in_blocks = [each.born for each in trace.blocks if each.unit and start <= each.born < turn]
    if in_blocks and reduced:
        first = min(each.born for unit in reduced for each in gradients[unit])
        last = max(reduced.values())
        # The next block is always being gathered while the current one runs.
        yield replace(gathered, born=min(in_blocks), died=sorted(reduced.values())[-2:][0])
        yield replace(gathered, born=min(in_blocks), died=max(in_blocks) + 0.1)
        yield replace(gathered, born=first, died=last + 0.1)
    # A block's gradients are copied into one buffer, which stays until the next block's are ready.
    times = [*sorted(reduced.values()), end + 0.2]
    for unit, own in gradients.items():
        done, size = reduced.get(unit, end + 0.2), sum(each.size for each in own)
        following = next((time for time in times if time > done), done + 0.3)
        yield from (replace(each, died=done + 0.2) for each in own)
        yield Block(size=size, category="temporaries", born=done + 0.15, died=following + 0.1)
        for each in own:
            yield replace(each, size=math.ceil(each.size / world_size), born=done + 0.25)
