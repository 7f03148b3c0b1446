"""Products of a few 16-bit rows with 8-bit weights, in Triton. Only a GPU's worker imports this."""

import triton
import triton.language as tl
from torch import Tensor


def product(rows: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    (count, depth), width = rows.shape, len(weight)
    out = rows.new_empty(count, width)
    if count == 1:
        columns, step = 4, min(triton.next_power_of_2(depth), 2048)
        _one_row[triton.cdiv(width, columns),](
            rows, weight, scale, out, width, depth, columns, step
        )
        return out
    side = min(max(triton.next_power_of_2(count), 16), 64)
    columns, step = 32, 256 if side == 16 else 128
    grid = triton.cdiv(count, side), triton.cdiv(width, columns)
    _several_rows[grid](
        rows, weight, scale, out, count, width, depth, side, columns, step, num_stages=4
    )
    return out


@triton.jit
def _one_row(
    row: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    depth: tl.constexpr,
    columns: tl.constexpr,
    step: tl.constexpr,
) -> None:
    own = tl.program_id(0) * columns + tl.arange(0, columns)
    starts = weight + tl.minimum(own, width - 1).to(tl.int64)[:, None] * depth
    sums = tl.zeros([columns, step], tl.float32)
    for start in tl.static_range(0, depth, step):
        along = start + tl.arange(0, step)[None, :]
        weights = tl.load(starts + along, along < depth, 0.0, eviction_policy="evict_first")
        sums += weights.to(tl.float32) * tl.load(row + along, along < depth, 0.0).to(tl.float32)
    tl.store(out + own, tl.sum(sums, 1) * tl.load(scale + own, own < width), own < width)


@triton.jit
def _several_rows(
    rows: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    side: tl.constexpr,
    columns: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """The weights are the first factor, which the tensor cores can take from registers."""
    some = (tl.program_id(0) * side + tl.arange(0, side))[None, :]
    own = (tl.program_id(1) * columns + tl.arange(0, columns))[:, None]
    starts = weight + tl.minimum(own, width - 1).to(tl.int64) * depth
    sums = tl.zeros([columns, side], tl.float32)
    for start in range(0, depth, step):
        along = start + tl.arange(0, step)
        weights = tl.load(starts + along[None, :], along[None, :] < depth, 0.0)
        inside = (some < count) & (along[:, None] < depth)
        given = tl.load(rows + some * depth + along[:, None], inside, 0.0)
        sums = tl.dot(weights.to(given.dtype), given, sums)
    scaled = sums * tl.load(scale + own, own < width)
    tl.store(out + some * width + own, scaled, (some < count) & (own < width))
