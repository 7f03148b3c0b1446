"""A Triton kernel for one new token's attention to a static cache. Only GPU workers import it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_BYTES = 2**14
# A long cache is split until there are this many programs, each with at least a few tiles.
ENOUGH_PROGRAMS, MIN_TILES = 256, 4
MIN_DOT_SIDE = 16


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    last: Tensor,
    owners: Tensor | None,
    bias: Tensor | None,
    scale: float,
    window: int,
) -> Tensor:
    rows, heads, width = query.shape
    _, kv_heads, capacity, _ = keys.shape
    group_side, width_side = (
        max(triton.next_power_of_2(each), MIN_DOT_SIDE) for each in (heads // kv_heads, width)
    )
    tile = min(max(TILE_BYTES // width_side // keys.itemsize, MIN_DOT_SIDE), 128)
    most = min(ENOUGH_PROGRAMS // (rows * kv_heads), min(capacity, window) // (tile * MIN_TILES))
    splits = 1 << max(most, 1).bit_length() - 1
    out = query.new_empty(query.shape)
    parts = sums = out
    if splits > 1:
        parts = query.new_empty(rows, heads, splits, width, dtype=torch.float32)
        sums = query.new_empty(rows, heads, splits, dtype=torch.float32)
    tensors = query, keys, values, last, owners, bias, parts, sums
    sizes = capacity, kv_heads, heads // kv_heads, group_side, width, width_side, tile, splits
    _attend[rows, kv_heads, splits](*tensors, *query.stride(), scale, window, *sizes)
    if splits > 1:
        _join[rows * heads,](parts, sums, out, width, width_side, splits)
    return out


@triton.jit
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lasts: tl.tensor,
    owners: tl.tensor,
    bias: tl.tensor,
    parts: tl.tensor,
    sums: tl.tensor,
    row_stride: tl.constexpr,
    head_stride: tl.constexpr,
    column_stride: tl.constexpr,
    scale: tl.constexpr,
    window: tl.constexpr,
    capacity: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    group_side: tl.constexpr,
    width: tl.constexpr,
    width_side: tl.constexpr,
    tile: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    """Attends for all the heads that share a key head, with a running softmax over the tiles."""
    row, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    members, columns = tl.arange(0, group_side), tl.arange(0, width_side)[None, :]
    heads, real = kv_head * group + members, members < group
    inside = real[:, None] & (columns < width)
    at = row * row_stride + heads[:, None] * head_stride + columns * column_stride
    asking = tl.load(query + at, inside, 0.0)
    last = tl.load(lasts + row).to(tl.int32)
    top = tl.full([group_side], -1e30, tl.float32)
    total = tl.zeros([group_side], tl.float32)
    mixed = tl.zeros([group_side, width_side], tl.float32)
    for start in range(tl.maximum(last + 1 - window, 0) + split * tile, last + 1, splits * tile):
        places = start + tl.arange(0, tile)
        seen = places <= last
        if owners is None:
            held = (row * kv_heads + kv_head) * capacity + places
        else:
            owner = tl.load(owners + row * capacity + places, seen, 0).to(tl.int64)
            held = (owner * kv_heads + kv_head) * capacity + places
        cells, wanted = held[:, None] * width + columns, seen[:, None] & (columns < width)
        key, value = tl.load(keys + cells, wanted, 0.0), tl.load(values + cells, wanted, 0.0)
        scores = tl.dot(asking, tl.trans(key), input_precision="ieee") * scale
        if bias is not None:
            by_distance = bias + heads[:, None] * capacity + (last - places)[None, :]
            scores += tl.load(by_distance, real[:, None] & seen[None, :], 0.0)
        scores = tl.where(seen[None, :], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * fade + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
        top = higher
    total = tl.maximum(total, 1e-30)
    part = (row * kv_heads * group + heads) * splits + split
    tl.store(parts + part[:, None] * width + columns, mixed / total[:, None], inside)
    if splits > 1:
        tl.store(sums + part, top + tl.log(total), real)


@triton.jit
def _join(
    parts: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    width_side: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    """Joins the splits of one row and head, weighted by their shares of the softmax."""
    head, columns = tl.program_id(0), tl.arange(0, width_side)
    part = head * splits + tl.arange(0, splits)
    logs = tl.load(sums + part)
    shares = tl.exp(logs - tl.max(logs))
    found = tl.load(parts + part[:, None] * width + columns[None, :], columns[None, :] < width, 0.0)
    mixed = tl.sum(found * shares[:, None], 0) / tl.sum(shares)
    tl.store(out + head * width + columns, mixed, columns < width)
