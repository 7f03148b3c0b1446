"""Turns examples of different sizes into the requests that rows time, and pads them in buckets."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from photofinish.datasets.free_shapes import Size, padded_size, without_padding
from photofinish.datasets.store import Store
from photofinish.interfaces import Shapes
from photofinish.scenarios.inference.specs import Layout, Prepared
from photofinish.scenarios.request_sizes import bucket_lengths, spread_requests

# A worker holds its requests in memory, so it takes only as many as fit in this, but at least 4.
MAX_STAGED_BYTES, MIN_REQUESTS = 2**28, 4


def request_count(prepared: Prepared, batch_size: int) -> int:
    """Counts the timed requests, or gives 0 if all batches have one shape."""
    if not prepared.inputs.free:
        return 0
    fitting = max(MAX_STAGED_BYTES // (batch_size * prepared.example_bytes), MIN_REQUESTS)
    return min(math.ceil(prepared.scored / batch_size), fitting)


def timed_requests(prepared: Prepared, batch_size: int) -> list[list[int]]:
    """Lists the scored examples of each timed request."""
    requests = spread_requests(
        prepared.scored, batch_size, lambda batch: math.prod(size_of_batch(prepared.inputs, batch))
    )
    return requests[: request_count(prepared, batch_size)]


def size_of_batch(store: Store, indices: Sequence[int]) -> Size:
    return padded_size([store.sizes[index % store.count] for index in indices])


def largest_batch(store: Store, batch_size: int) -> int:
    """Gives the index of the batch with the largest size, among those that cover all examples."""
    starts = range(0, store.count, batch_size)
    sizes = [size_of_batch(store, range(start, start + batch_size)) for start in starts]
    return int(np.argmax(list(map(math.prod, sizes))))


def buckets_for(prepared: Prepared, shapes: Shapes, batch_size: int) -> list[Size]:
    """Lists the sizes that a variant's batches are padded to, from the smallest up.

    They are the few that leave the timed requests with the least padding. The last holds every
    example, and is the only one for images and for a variant that takes one shape.
    """
    store = prepared.inputs
    if not store.free or shapes == "free":
        return []
    if shapes == "fixed" or len(store.largest) > 1:
        return [store.largest]
    requests = timed_requests(prepared, batch_size)
    lengths = [size_of_batch(store, each)[0] for each in requests]
    return [(length,) for length in bucket_lengths(lengths, store.largest[0])]


def own_outputs(
    outputs: Sequence[np.ndarray], layout: Layout, store: Store, start: int
) -> list[Any]:
    """Takes the padding off the outputs of the batch that begins at example `start`."""
    if not (layout.token_axes or layout.counted):
        return list(outputs)
    indices = range(start, start + len(outputs[0]) if store.free else start)
    lengths = [store.sizes[index % store.count][0] for index in indices]
    return without_padding(outputs, lengths, layout.token_axes, layout.counted)


def described(store: Store, scored: int, is_sorted: bool) -> dict[str, Any] | None:
    """Sums up the scored examples' sizes for a row's params, if they differ."""
    if not store.free:
        return None
    sizes = np.array(store.sizes[:scored])
    low, middle, high = np.quantile(sizes, [0, 0.5, 1], axis=0, method="higher").tolist()
    axes = list(store.free.axes)
    return {"axes": axes, "min": low, "median": middle, "max": high, "sorted": is_sorted}
