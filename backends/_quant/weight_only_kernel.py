"""Triton kernels that multiply a few 16-bit rows by 16-, 8- or 4-bit weights.

Only a GPU worker loads them. Their sizes are fixed, so that every process sums in the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Each has the outputs per program, the inputs read per step, and the number of warps. These were
# the fastest for the layers of Llama 2 7B on an H200.
ONE_ROW_16_BITS, ONE_ROW_4_BITS = (1, 2048, 4), (8, 4096, 4)
ONE_ROW_INT8, ONE_ROW_FP8 = (8, 1024, 2), (2, 1024, 1)
SEVERAL_ROWS = (64, 128, 4)
SIGN_BITS, GROUPS_AT_ONCE = tl.constexpr(0x80808080 - 2**32), tl.constexpr(32)


def product(rows: Tensor, weight: Tensor, scale: Tensor | None, parts: Tensor) -> None:
    (count, depth), width = rows.shape, len(weight)
    group = 0
    if scale is not None and weight.dtype == torch.uint8:
        # A scale and its centre are read as one 32-bit word.
        group, scale = depth // len(scale), scale.view(torch.int32)
    if count > 1:
        (columns, step, warps), side = SEVERAL_ROWS, min(max(triton.next_power_of_2(count), 16), 64)
        grid = triton.cdiv(width, columns), triton.cdiv(count, side), len(parts)
        sizes = width, depth, columns, group or step, side, len(parts)
        _several_rows[grid](rows, weight, scale, parts, count, *sizes, num_warps=warps)
        return
    kernel, more = _one_row, []
    columns, step, warps = ONE_ROW_16_BITS if scale is None else ONE_ROW_FP8
    if group:
        kernel, weight, more = _one_row_by_4_bits, weight.view(torch.int32), [group]
        columns, step, warps = ONE_ROW_4_BITS
    elif weight.dtype == torch.int8 and depth % 4 == 0:
        kernel, weight = _one_row_by_words, weight.view(torch.int32)
        columns, step, warps = ONE_ROW_INT8
    step = min(step, triton.next_power_of_2(depth))
    kernel[(triton.cdiv(width, columns),)](
        rows, weight, scale, parts, width, depth, columns, step, *more, num_warps=warps
    )


def widen(weight: Tensor, scale: Tensor, out: Tensor) -> None:
    """Write 4-bit weights as bfloat16, in half the time of the code that the compiler makes."""
    (width, depth), groups = out.shape, len(scale)
    grid = width, triton.cdiv(groups, GROUPS_AT_ONCE.value)
    _widen[grid](weight, scale.view(torch.int32), out, width, groups, depth // groups)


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
    products = tl.sum(sums, 1)
    if scale is not None:
        products *= tl.load(scale + own, own < width)
    tl.store(out + own, products, own < width)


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


@triton.jit
def _one_row_by_4_bits(
    row: tl.tensor,
    words: tl.tensor,
    pairs: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    depth: tl.constexpr,
    columns: tl.constexpr,
    step: tl.constexpr,
    group: tl.constexpr,
) -> None:
    """Multiply one row by 4-bit weights, which are read as subnormal floats too.

    A thread reads four words of each output, which lie in one group. The outputs take turns, since
    the threads would have to swap their values in a tile that held them all.
    """
    first, places = tl.program_id(0) * columns, tl.arange(0, columns)
    sums = tl.zeros([step // 32, columns], tl.float32)
    for start in tl.static_range(0, depth // 32, step // 32):
        chunk = start + tl.arange(0, step // 32)
        inside, groups = chunk < depth // 32, chunk // (group // 32)
        along = chunk[:, None] * 4 + tl.arange(0, 4)[None, :]
        # A word's low halves meet four values of the row, and its high halves four later ones.
        fours = row.to(tl.pointer_type(tl.int64)) + along + groups[:, None] * (group // 8)
        low, high = (
            tl.load(fours, inside[:, None], 0),
            tl.load(fours + group // 8, inside[:, None], 0),
        )
        for column in tl.static_range(columns):
            own = tl.minimum(first + column, width - 1).to(tl.int64)
            pointers = words + own * (depth // 8) + along
            word = tl.load(pointers, inside[:, None], 0, eviction_policy="evict_first")
            pair = tl.load(pairs + groups * width + own, inside, 0)
            products, total = _products_of_word(word, low, high)
            scale = (pair << 16).to(tl.float32, bitcast=True)
            centre = (pair >> 16 << 16).to(tl.float32, bitcast=True)
            found = scale * products + (centre - 8 * scale) * total
            sums = tl.where(places[None, :] == column, sums + found[:, None], sums)
    tl.store(out + first + places, tl.sum(sums, 0), first + places < width)


@triton.jit
def _products_of_word(
    word: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return each thread's sum of levels times inputs, and its sum of inputs."""
    products, total = tl.zeros(word.shape, tl.float32), tl.zeros(word.shape, tl.float32)
    for half in tl.static_range(2):
        for byte in tl.static_range(4):
            four = high if half else low
            given = ((four >> 16 * byte).to(tl.int32) << 16).to(tl.float32, bitcast=True)
            bits = (word >> 16 * (byte // 2)) & (0xF << (8 * (byte % 2) + 4 * half))
            lifted = given * 2.0 ** (90 - 8 * (byte % 2) - 4 * half)
            products += bits.to(tl.float32, bitcast=True) * lifted
            total += given
    return tl.sum(products, 1) * 2.0**59, tl.sum(total, 1)


@triton.jit
def _several_rows(
    rows: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    columns: tl.constexpr,
    step: tl.constexpr,
    side: tl.constexpr,
    parts: tl.constexpr,
) -> None:
    """Multiply one part of several rows. With 4 bits, a step is a group.

    The weights are the first factor, which the tensor cores can take from registers.
    """
    some = (tl.program_id(1) * side + tl.arange(0, side))[None, :]
    own = (tl.program_id(0) * columns + tl.arange(0, columns))[:, None]
    nearest, share = tl.minimum(own, width - 1).to(tl.int64), tl.cdiv(depth, parts * step) * step
    first, sums = tl.program_id(2) * share, tl.zeros([columns, side], tl.float32)
    for start in tl.range(first, tl.minimum(first + share, depth), step, num_stages=3):
        if weight.dtype.element_ty == tl.uint8:
            along = tl.arange(0, step // 2)
            packed = tl.load(weight + nearest * (depth // 2) + start // 2 + along[None, :])
            pair = tl.load(scale + start // step * width + nearest)
            for half in tl.static_range(2):
                inputs = rows + some * depth + start + half * (step // 2) + along[:, None]
                given = tl.load(inputs, some < count, 0.0)
                sums = tl.dot(_widened((packed >> 4 * half) & 15, pair), given, sums)
        else:
            along = start + tl.arange(0, step)
            weights = tl.load(
                weight + nearest * depth + along[None, :], along[None, :] < depth, 0.0
            )
            inside = (some < count) & (along[:, None] < depth)
            given = tl.load(rows + some * depth + along[:, None], inside, 0.0)
            if weights.dtype.is_fp8():
                # Converting FP8 directly to bfloat16 is several times slower.
                weights = weights.to(tl.float32)
            sums = tl.dot(weights.to(given.dtype), given, sums)
    if scale is not None and weight.dtype.element_ty != tl.uint8:
        sums *= tl.load(scale + nearest)
    places = (tl.program_id(2) * count + some) * width + own
    tl.store(out + places, sums, (some < count) & (own < width))


@triton.jit
def _widen(
    weight: tl.tensor,
    pairs: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    groups: tl.constexpr,
    group: tl.constexpr,
) -> None:
    own, along = tl.program_id(0).to(tl.int64), tl.arange(0, group // 2)[None, :]
    some = (tl.program_id(1) * GROUPS_AT_ONCE + tl.arange(0, GROUPS_AT_ONCE))[:, None]
    starts, inside = (own * groups + some) * (group // 2), some < groups
    packed = tl.load(weight + starts + along, inside, 0)
    pair = tl.load(pairs + some * width + own, inside, 0)
    for half in tl.static_range(2):
        places = out + 2 * starts + half * (group // 2) + along
        tl.store(places, _widened((packed >> 4 * half) & 15, pair), inside)


@triton.jit
def _widened(levels: tl.tensor, pair: tl.tensor) -> tl.tensor:
    """Turn levels into bfloat16 weights. Set into the bits of 128, a level reads as a float."""
    centred = (levels.to(tl.int16) | 0x4300).to(tl.bfloat16, bitcast=True) - 136
    scale = pair.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return tl.fma(centred, scale, (pair >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True))
