"""A static KV cache, and attention that reads only the part of it that is in use.

Each sequence has its own position, and its tokens begin at the start of the cache. Prompts of
unequal length therefore need no mask: causal attention never looks ahead, and new tokens overwrite
the padding.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

NO_WINDOW = 2**30


class CacheIndex:
    """Tracks where each sequence of the batch, beams included, writes its next token.

    A beam's earlier tokens stay where they were written, and `owners` has the row that holds each
    of them.
    """

    def __init__(self, batch_size: int, beams: int, capacity: int, device: torch.device) -> None:
        self.beams, self.capacity = beams, capacity
        self.prefilling = False
        self.rows = torch.arange(batch_size * beams, device=device)
        self.positions = torch.zeros_like(self.rows)
        self.owners = self.rows.new_zeros(len(self.rows), capacity).int() if beams > 1 else None

    def begin(self, positions: Tensor) -> None:
        """Starts every beam after its prompt, which the first beam's row holds."""
        self.positions.view(-1, self.beams).copy_(positions[:, None])
        if self.owners is not None:
            self.owners.copy_((self.rows - self.rows % self.beams)[:, None])

    def claim(self) -> None:
        """Records that each beam's own row holds its next token."""
        if self.owners is not None:
            self.owners.scatter_(1, self.positions[:, None], self.rows[:, None].int())

    def follow(self, parents: Tensor) -> None:
        """Gives each beam the earlier tokens of its parent, without copying the cache."""
        if self.owners is not None:
            self.owners.copy_(self.owners[parents])


@dataclass(frozen=True, eq=False)
class LayerCache:
    """One layer's keys and values, indexed by row, head and position."""

    index: CacheIndex
    keys: Tensor
    values: Tensor

    @classmethod
    def empty(cls, index: CacheIndex, heads: int, width: int, dtype: torch.dtype) -> "LayerCache":
        shape = (len(index.rows), heads, index.capacity, width)
        return cls(index, *(index.rows.new_zeros(shape, dtype=dtype) for _ in range(2)))

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int = NO_WINDOW,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Stores the new keys and values, and attends to the cache.

        The arguments and the result are indexed by row, head and token.
        """
        index, tokens = self.index, query.shape[2]
        if not index.prefilling:
            self.keys[index.rows, :, index.positions] = key[:, :, 0]
            self.values[index.rows, :, index.positions] = value[:, :, 0]
            held = self.keys, self.values, index.positions, index.owners
            return attend_to_cache(query[:, :, 0], *held, bias, scale, window)[:, :, None]
        self.keys[:: index.beams, :, :tokens] = key
        self.values[:: index.beams, :, :tokens] = value
        near = None
        if window < tokens:
            near = query.new_ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - window)
        grouped = query.shape[1] != key.shape[1]
        return scaled_dot_product_attention(
            query, key, value, near, is_causal=near is None, scale=scale, enable_gqa=grouped
        )


@torch.library.custom_op("photofinish::attend_to_cache", mutates_args=())
def attend_to_cache(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    last: Tensor,
    owners: Tensor | None,
    bias: Tensor | None,
    scale: float,
    window: int,
) -> Tensor:
    """Attends with one query for each row and head to the `window` positions up to `last`.

    `bias` is indexed by head and by distance from the row's `last` position.
    """
    if query.is_cuda:
        from photofinish.scenarios.generation.attention_kernel import attend

        return attend(query, keys, values, last, owners, bias, scale, window)
    nearest, furthest = map(int, last.aminmax())
    span = slice(max(nearest + 1 - window, 0), furthest + 1)
    mask = None
    if owners is not None or bias is not None or nearest < furthest:
        positions = torch.arange(span.start, span.stop)
        distances = last[:, None, None, None] - positions
        mask = (distances >= 0) & (distances < window)
        if bias is not None:
            added = bias[:, distances[:, 0].clamp(min=0)].transpose(0, 1)
            mask = added.masked_fill(~mask, -torch.inf)
    if owners is None:
        keys, values = keys[:, :, span], values[:, :, span]
    else:
        keys, values = (
            each[owners[:, span], :, positions].transpose(1, 2) for each in (keys, values)
        )
    grouped = query.shape[1] != keys.shape[1]
    attended = scaled_dot_product_attention(
        query[:, :, None], keys, values, mask, scale=scale, enable_gqa=grouped
    )
    return attended[:, :, 0].contiguous()


attend_to_cache.register_fake(lambda query, *_: query.new_empty(query.shape))
