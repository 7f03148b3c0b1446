"""A static KV cache, and attention that reads only the part of it that is in use.

Each sequence has its own position, and its tokens start at the cache's first place. So unequal
prompts need no mask: causal attention never looks ahead, and new tokens overwrite the pads.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

NO_WINDOW = 2**30


class Places:
    """Where each of the batch's sequences, beams included, writes next.

    A beam's past stays where it was written: `owners` has the row that holds each of its tokens.
    """

    def __init__(self, batch_size: int, beams: int, capacity: int, device: torch.device) -> None:
        self.beams, self.capacity = beams, capacity
        self.prefilling = False
        self.rows = torch.arange(batch_size * beams, device=device)
        self.positions = torch.zeros_like(self.rows)
        self.owners = self.rows.new_zeros(len(self.rows), capacity).int() if beams > 1 else None

    def begin(self, positions: Tensor) -> None:
        """Every beam goes on from its prompt, which the first of them holds."""
        self.positions.view(-1, self.beams).copy_(positions[:, None])
        if self.owners is not None:
            self.owners.copy_((self.rows - self.rows % self.beams)[:, None])

    def claim(self) -> None:
        if self.owners is not None:
            self.owners.scatter_(1, self.positions[:, None], self.rows[:, None].int())

    def follow(self, parents: Tensor) -> None:
        if self.owners is not None:
            self.owners.copy_(self.owners[parents])


@dataclass(frozen=True, eq=False)
class Slot:
    """One layer's keys and values, by row, head and place."""

    places: Places
    keys: Tensor
    values: Tensor

    @classmethod
    def empty(cls, places: Places, heads: int, width: int, dtype: torch.dtype) -> "Slot":
        shape = (len(places.rows), heads, places.capacity, width)
        return cls(places, *(places.rows.new_zeros(shape, dtype=dtype) for _ in range(2)))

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
        """Keeps the keys and values too. All are by row, head and token, and so is the result."""
        places, tokens = self.places, query.shape[2]
        if not places.prefilling:
            self.keys[places.rows, :, places.positions] = key[:, :, 0]
            self.values[places.rows, :, places.positions] = value[:, :, 0]
            held = self.keys, self.values, places.positions, places.owners
            return attend_to_cache(query[:, :, 0], *held, bias, scale, window)[:, :, None]
        self.keys[:: places.beams, :, :tokens] = key
        self.values[:: places.beams, :, :tokens] = value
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
    """One query for each row and head, over the `window` places up to the row's `last`.

    `bias` is by head and by distance from that place.
    """
    if query.is_cuda:
        from photofinish.scenarios.generation.attention_kernel import attend

        return attend(query, keys, values, last, owners, bias, scale, window)
    nearest, furthest = map(int, last.aminmax())
    span = slice(max(nearest + 1 - window, 0), furthest + 1)
    mask = None
    if owners is not None or bias is not None or nearest < furthest:
        places = torch.arange(span.start, span.stop)
        distances = last[:, None, None, None] - places
        mask = (distances >= 0) & (distances < window)
        if bias is not None:
            added = bias[:, distances[:, 0].clamp(min=0)].transpose(0, 1)
            mask = added.masked_fill(~mask, -torch.inf)
    if owners is None:
        keys, values = keys[:, :, span], values[:, :, span]
    else:
        keys, values = (each[owners[:, span], :, places].transpose(1, 2) for each in (keys, values))
    grouped = query.shape[1] != keys.shape[1]
    attended = scaled_dot_product_attention(
        query[:, :, None], keys, values, mask, scale=scale, enable_gqa=grouped
    )
    return attended[:, :, 0].contiguous()


attend_to_cache.register_fake(lambda query, *_: query.new_empty(query.shape))
