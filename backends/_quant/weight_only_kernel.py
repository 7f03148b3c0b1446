"""Triton kernels that multiply a few bfloat16 rows by 8-bit weights.

Only a GPU worker loads them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Each configuration has the outputs per program, the inputs read per step, and the number of warps.
ONE_ROW = [(4, 512, 1), (8, 512, 1), (4, 1024, 2), (8, 2048, 4)]
SEVERAL_ROWS = [(32, 256, 4), (64, 256, 4), (64, 128, 4)]
SIGN_BITS = tl.constexpr(0x80808080 - 2**32)


def product(rows: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    (count, depth), width = rows.shape, len(weight)
    out = rows.new_empty(count, width)
    side = min(max(triton.next_power_of_2(count), 16), 64)

    def grid(chosen: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(width, chosen["columns"]), triton.cdiv(count, side)

    if count > 1:
        _several_rows[grid](rows, weight, scale, out, count, width, depth, side)
    elif weight.dtype == torch.int8 and depth % 4 == 0:
        _one_row_by_words[grid](rows, weight.view(torch.int32), scale, out, width, depth)
    else:
        _one_row[grid](rows, weight, scale, out, width, depth)
    return out


def _tuned(shapes: list[tuple[int, int, int]], *key: str) -> Any:
    configs = [triton.Config({"columns": c, "step": s}, warps, 4) for c, s, warps in shapes]
    return triton.autotune(configs, [*key, "width", "depth"])


@_tuned(ONE_ROW)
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


@_tuned(ONE_ROW)
@triton.jit
def _one_row_by_words(
    row: tl.tensor,
    words: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    depth: tl.constexpr,
    columns: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Multiply one row by INT8 weights without converting an integer to a float.

    A GPU converts integers more slowly than it reads them. With its sign bit flipped, a byte is its
    weight plus 128. Masked out of its 32-bit word and read as a subnormal float, it is that number
    times 2^-149, which multiplies at full speed.
    """
    own = tl.program_id(0) * columns + tl.arange(0, columns)
    starts = words + tl.minimum(own, width - 1).to(tl.int64)[:, None] * (depth // 4)
    sums, total = tl.zeros([columns, step // 4], tl.float32), tl.zeros([step // 4], tl.float32)
    for start in tl.static_range(0, depth // 4, step // 4):
        along = start + tl.arange(0, step // 4)
        inside = along < depth // 4
        # Each thread reads two words, to match its part of the row. Otherwise the threads would
        # have to swap their values.
        pointers = tl.max_contiguous(starts + along[None, :], [1, 2])
        word = tl.load(pointers, inside[None, :], 0, eviction_policy="evict_first") ^ SIGN_BITS
        # Each load holds four bfloat16 values, each of which is the upper half of an FP32 value.
        four = tl.load(row.to(tl.pointer_type(tl.int64)) + along, inside, 0)
        for byte in tl.static_range(4):
            given = ((four >> 16 * byte).to(tl.int32) << 16).to(tl.float32, bitcast=True)
            bits = (word >> 16 * (byte // 2)) & (0xFF << 8 * (byte % 2))
            lifted = given * 2.0 ** (90 - 8 * (byte % 2))
            sums += bits.to(tl.float32, bitcast=True) * lifted[None, :]
            total += given
    products = tl.sum(sums, 1) * 2.0**59 - 128 * tl.sum(total)
    tl.store(out + own, products * tl.load(scale + own, own < width), own < width)


@_tuned(SEVERAL_ROWS, "count")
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
    """Multiply several rows.

    The weights are the first factor, which the tensor cores can take from registers.
    """
    some = (tl.program_id(1) * side + tl.arange(0, side))[None, :]
    own = (tl.program_id(0) * columns + tl.arange(0, columns))[:, None]
    starts = weight + tl.minimum(own, width - 1).to(tl.int64) * depth
    sums = tl.zeros([columns, side], tl.float32)
    for start in range(0, depth, step):
        along = start + tl.arange(0, step)
        weights = tl.load(starts + along[None, :], along[None, :] < depth, 0.0)
        inside = (some < count) & (along[:, None] < depth)
        given = tl.load(rows + some * depth + along[:, None], inside, 0.0)
        if weights.dtype != tl.int8:
            # Converting FP8 directly to bfloat16 is several times slower.
            weights = weights.to(tl.float32)
        sums = tl.dot(weights.to(given.dtype), given, sums)
    scaled = sums * tl.load(scale + own, own < width)
    tl.store(out + some * width + own, scaled, (some < count) & (own < width))
