"""A Triton kernel that does the whole copy-out in one launch.

Each program writes one tile of one output and gathers what belongs there, so tiles are full however
short the shards are. A table on the device says where each output's bytes come from.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = tl.constexpr(16384)
WARPS = 8
# The search reads this many table entries at a time, since each read waits for the last.
WAYS = tl.constexpr(256)


class OneLaunch:
    """Launches the kernel, and reuses its table until one of the tensors moves.

    `flat` and each output have a row for each rank.
    """

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._launch: Callable[[], Any] | None = None

    def __call__(self, flat: Tensor, outputs: list[Tensor]) -> None:
        addresses = [flat.data_ptr(), *map(Tensor.data_ptr, outputs)]
        if self._launch and addresses == self._addresses:
            self._launch()
        else:
            self._launch, self._addresses = _launched(flat, outputs), addresses


def _launched(flat: Tensor, outputs: list[Tensor]) -> Callable[[], Any] | None:
    """Launches the kernel, and returns a function that relaunches it without Triton's checks.

    Under Triton's interpreter there is no compiled kernel to launch again, so it returns None.
    """
    lines, tiles, source, world = [], 0, flat.data_ptr(), len(flat)
    for output in (each for each in outputs if each.numel()):
        shard = output.nbytes // world
        gap = flat.nbytes // world - shard
        lines.append([tiles, source, output.data_ptr(), output.nbytes, shard, gap])
        tiles, source = tiles + triton.cdiv(output.nbytes, TILE.value), source + shard
    if not lines:
        return None
    table = torch.tensor(lines).T.contiguous().to(flat.device)
    if not (kernel := _copy_out[tiles,](table, len(lines), num_warps=WARPS)):
        return None
    run, handles = kernel.run, (kernel.function, kernel.packed_metadata, None, None, None)
    stream, index = torch._C._cuda_getCurrentRawStream, flat.device.index
    return lambda: run(tiles, 1, 1, stream(index), *handles, table.data_ptr(), len(lines))


@triton.jit(do_not_specialize=["lines"])
def _copy_out(table: tl.tensor, lines: tl.int32) -> None:
    tile = tl.program_id(0)
    low, span = 0, lines
    while span > 1:
        span = tl.cdiv(span, WAYS)
        places = low + tl.arange(0, WAYS) * span
        firsts = tl.load(table + places, places < lines, tile + 1)
        low += (tl.sum((firsts <= tile).to(tl.int32)) - 1) * span
    line = table + low
    start = (tile - tl.load(line)) * TILE
    shard, gap = tl.load(line + 4 * lines), tl.load(line + 5 * lines)
    rank = start // shard
    source, target = tl.load(line + lines) + start + rank * gap, tl.load(line + 2 * lines) + start
    # Clamped to the tile, these values fit into 32 bits, in which a GPU divides far faster.
    size = tl.minimum(tl.load(line + 3 * lines) - start, TILE).to(tl.int32)
    rest = tl.minimum((rank + 1) * shard - start, TILE).to(tl.int32)
    step = tl.minimum(shard, TILE).to(tl.int32)
    if target % 16 != 0:
        for first in range(0, size, 128):
            at = first + tl.arange(0, 128)
            _copy_bytes(source, target, at, at < size, rest, step, gap)
    else:
        _copy_vectors(source, target, size, rest, step, gap)
        if shard % 16 != 0:
            for first in range(rest, tl.minimum(size + 1, TILE), 8 * step):
                ends = first + tl.arange(0, 128) // 16 * step
                at = ends // 16 * 16 + tl.arange(0, 128) % 16
                _copy_bytes(source, target, at, (ends % 16 != 0) & (at < size), rest, step, gap)


@triton.jit
def _ends_before(at: tl.tensor, rest: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Counts the shards that end before a byte of the tile. The first ends after `rest` bytes."""
    return ((at + step - rest).to(tl.uint32) // step.to(tl.uint32)).to(tl.int32)


@triton.jit
def _copy_bytes(
    source: tl.tensor,
    target: tl.tensor,
    at: tl.tensor,
    wanted: tl.tensor,
    rest: tl.tensor,
    step: tl.tensor,
    gap: tl.tensor,
) -> None:
    found = source.to(tl.pointer_type(tl.uint8)) + at + _ends_before(at, rest, step) * gap
    tl.store(target.to(tl.pointer_type(tl.uint8)) + at, tl.load(found, wanted), wanted)


@triton.jit
def _copy_vectors(
    source: tl.tensor,
    target: tl.tensor,
    size: tl.tensor,
    rest: tl.tensor,
    step: tl.tensor,
    gap: tl.tensor,
) -> None:
    """Copies each 16 bytes in which no shard ends, from one or two aligned vectors."""
    vectors, pair = tl.arange(0, TILE // 16), tl.arange(0, 2)[None, :]
    at = vectors * 16
    ends = _ends_before(at, rest, step)
    whole = (at < size) & (at + 16 <= rest + ends * step)
    found = (source & 15) + at + ends * gap
    shift = (found & 15).to(tl.int32)
    words = tl.multiple_of((source & -16).to(tl.pointer_type(tl.uint64)), 16)
    words += (found >> 4)[:, None] * 2 + pair
    a, b = tl.split(tl.load(words, whole[:, None]))
    c, d = tl.split(tl.load(words + 2, (whole & (shift > 0))[:, None]))
    late, bits = shift >= 8, (shift & 7) * 8
    a, b, c = tl.where(late, b, a), tl.where(late, c, b), tl.where(late, d, c)
    value = tl.join(a >> bits | b << 1 << 63 - bits, b >> bits | c << 1 << 63 - bits)
    into = tl.multiple_of(target.to(tl.pointer_type(tl.uint64)), 16)
    tl.store(into + vectors[:, None] * 2 + pair, value, whole[:, None])
