"""Computes a trace's peak memory. For a GPU it replays the rules of PyTorch's allocator."""

import bisect
import collections
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from photofinish.estimation.trace import Block, Hardware
from photofinish.results.schema import CATEGORIES, MB

# These sizes are those of c10/cuda/CUDACachingAllocator.cpp.
MIN_BLOCK, SMALL, SMALL_SEGMENT = 512, MB, 2 * MB
LARGE, MIDDLE_SEGMENT, LARGE_ROUNDING = 10 * MB, 20 * MB, 2 * MB
STEPS = 3
MAX_MODULES = 12
REST = "the rest"


@dataclass(frozen=True, kw_only=True)
class Peak:
    """The memory at a step's peak, and the blocks that are alive then.

    `total` predicts `max_memory_allocated`. `fits` is None if the capacity is unknown.
    """

    total: int
    reserved: int | None
    live: list[Block]
    fits: bool | None

    def by_category(self) -> dict[str, int]:
        """Sums the bytes by category. What the allocator adds by rounding counts as `other`."""
        sizes = dict.fromkeys(CATEGORIES, 0)
        for block in self.live:
            sizes[block.category] += block.size
        sizes["other"] += self.total - sum(sizes.values())
        return {"total": self.total, **sizes}

    def by_module(self) -> dict[str, dict[str, int]]:
        """Sums the bytes by module, largest first.

        The matching parts of a list's layers are added up, as in `layers.*.mlp`.
        """
        sizes: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for block in self.live:
            sizes[_group(block)][block.category] += block.size
        rest = sizes.pop("", collections.Counter())
        ranked = sorted(sizes, key=lambda name: -sizes[name].total())
        for name in ranked[MAX_MODULES:]:
            rest += sizes[name]
        rest["other"] += self.total - sum(block.size for block in self.live)
        return {name: dict(sizes[name]) for name in ranked[:MAX_MODULES]} | {REST: dict(rest)}


def peak_of(blocks: Sequence[Block], hardware: Hardware) -> Peak:
    """Finds the peak of the steps after the first.

    Only the first step allocates what outlasts a step, such as the optimizer's state.
    """
    events = sorted(
        [(block.born, False, index) for index, block in enumerate(blocks)]
        + [(block.died, True, index) for index, block in enumerate(blocks) if block.died < math.inf]
    )
    pool = CachingAllocator(hardware.capacity_bytes) if hardware.kind == "cuda" else None
    held: dict[int, tuple[int, int]] = {}
    allocated, total, when = 0, 0, 0.0
    for step in range(STEPS):
        for time, dies, index in events:
            if dies:
                address, size = held.pop(index)
                allocated -= size
                if pool and size:
                    pool.free(address, size)
            elif index not in held:
                size = blocks[index].size
                held[index] = pool.allocate(size) if pool and size else (0, size)
                allocated += held[index][1]
            if step and allocated > total:
                total, when = allocated, time
        if pool and not step:
            pool.release()
            pool.max_reserved = pool.reserved
    fits = None
    if hardware.capacity_bytes is not None:
        fits = not pool.overflowed if pool else total <= hardware.capacity_bytes
    live = [each for each in blocks if each.died == math.inf or each.born <= when < each.died]
    return Peak(total=total, reserved=pool.max_reserved if pool else None, live=live, fits=fits)


class CachingAllocator:
    """A model of PyTorch's CUDA allocator, which can itself run only on a GPU.

    It takes the best fit within segments, splits and joins blocks, and releases segments only when
    memory runs short.
    """

    def __init__(self, capacity: int | None) -> None:
        self.reserved = self.max_reserved = 0
        self.overflowed = False
        self._capacity = math.inf if capacity is None else capacity
        self._segments: dict[int, int] = {}
        # Small blocks lie at negative addresses, and each kind has its own list.
        self._free: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}

    def allocate(self, wanted: int) -> tuple[int, int]:
        """Returns a block's address and size. A remainder too small to split off stays in it."""
        size = _rounded(wanted, MIN_BLOCK)
        free = self._free[small := size <= SMALL]
        if (index := bisect.bisect_left(free, (size, -math.inf))) < len(free):
            room, address = free[index]
            self._take(address)
        else:
            room = MIDDLE_SEGMENT if size < LARGE else _rounded(size, LARGE_ROUNDING)
            address = self._new_segment(room := SMALL_SEGMENT if small else room, small)
        if room - size <= (0 if small else SMALL):
            return address, room
        self._put(address + size, room - size)
        return address, size

    def free(self, address: int, size: int) -> None:
        if address + size in self._size_at:
            size += self._take(address + size)
        if address in self._start_before:
            size += self._take(address := self._start_before[address])
        self._put(address, size)

    def release(self) -> None:
        for address, size in list(self._segments.items()):
            if self._size_at.get(address) == size:
                self.reserved -= self._take(address)
                del self._segments[address]

    def _new_segment(self, size: int, small: bool) -> int:
        if self.reserved + size > self._capacity:
            self.release()
        self.reserved += size
        self.overflowed |= self.reserved > self._capacity
        self.max_reserved = max(self.max_reserved, self.reserved)
        # The gap keeps the blocks of two segments from being joined.
        if small:
            address = min(min(self._segments, default=0), 0) - size - 1
        else:
            last = max(max(self._segments, default=0), 0)
            address = last + self._segments.get(last, 0) + 1
        self._segments[address] = size
        return address

    def _put(self, address: int, size: int) -> None:
        bisect.insort(self._free[address < 0], (size, address))
        self._size_at[address], self._start_before[address + size] = size, address

    def _take(self, address: int) -> int:
        size, free = self._size_at.pop(address), self._free[address < 0]
        del self._start_before[address + size], free[bisect.bisect_left(free, (size, address))]
        return size


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _group(block: Block) -> str:
    depth = block.unit.count(".") + 2 if block.unit else 3
    name = ".".join(block.module.split(".")[:depth])
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name) if block.unit else name
