"""Finds the outputs' positions that belong to padding, where runtimes may give any value."""

from collections.abc import Iterator

import numpy as np
from torch import nn

from photofinish.datasets.store import Store
from photofinish.quality.distances import Padding, outputs_agree
from photofinish.scenarios.inference.reference import Outputs, batch_at, run
from photofinish.scenarios.inference.specs import Layout

MASK = "attention_mask"
CHUNK = 256
TOLERANCE = 1e-3


def padding_of_tokens(store: Store, layout: Layout) -> dict[int, Padding]:
    """Gives the padding that outputs get when examples of their own lengths are read together."""
    spans = np.array([(0, size[0]) for size in store.sizes])
    return {index: Padding(spans, axes) for index, axes in layout.token_axes.items()}


def find_padding(module: nn.Module, store: Store, outputs: Outputs) -> dict[int, Padding]:
    """Gives the padding by the index of each output that has a value for every position.

    An `attention_mask` is taken at its word. Any other run of one value at an input's edge is
    padding only if the model gives the same answers without it.
    """
    sizes = {size for each in outputs for size in each.shape[1:]}
    for name in sorted(store.fields, key=lambda name: name != MASK):
        dtype, shape = store.fields[name]
        # Frames of floats are padded with zeros, but a zero among plain features is a value.
        sequence = len(shape) == (2 if "float" in dtype else 1)
        if not sequence or shape[0] not in sizes:
            continue
        for spans in _candidate_spans(store, name):
            axes = _position_axes(module, store, spans, shape[0], trusted=name == MASK)
            if axes is None and name == MASK:
                axes = [(1,) if e.ndim == 3 and e.shape[1] == shape[0] else () for e in outputs]
            if axes is not None:
                return {index: Padding(spans, own) for index, own in enumerate(axes) if own}
    return {}


def _candidate_spans(store: Store, name: str) -> Iterator[np.ndarray]:
    """Yields the real positions' spans for each value that occurs only in runs at the edges."""
    first = store.read(0, min(CHUNK, store.count))[name]
    values = [0]
    if first.ndim == 2 and name != MASK:
        edges = (np.unique(first[:, place], return_counts=True) for place in (-1, 0))
        values += [found[counts.argmax()].item() for found, counts in edges]
    for value in dict.fromkeys(values):
        spans = []
        for start in range(0, store.count, CHUNK):
            inputs = store.read(start, min(CHUNK, store.count - start))[name]
            real = (inputs != value).reshape(*inputs.shape[:2], -1).any(axis=2)
            begin, end = real.argmax(axis=1), real.shape[1] - real[:, ::-1].argmax(axis=1)
            if (end - begin != real.sum(axis=1)).any():
                break
            spans.append(np.stack([begin, end], axis=1))
        else:
            lengths = np.diff(found := np.concatenate(spans))
            # A marker that ends every example is no padding, which makes lengths differ.
            if lengths.min() < (first.shape[1] if name == MASK else lengths.max()):
                yield found


def _position_axes(
    module: nn.Module, store: Store, spans: np.ndarray, length: int, trusted: bool
) -> list[tuple[int, ...]] | None:
    """Runs the shortest example with and without its padding, to see which axes follow its length.

    Gives None if the model takes only one length, or if the supposed padding changes its answers.
    """
    index = int(np.diff(spans).argmin())
    real = slice(*spans[index])
    whole = {name: each[[0, 0]] for name, each in batch_at(store, index, 1).items()}
    # A decoder's inputs have padding of their own, even where they are as long as the encoder's.
    cut = whole | {
        name: each[:, real]
        for name, each in whole.items()
        if each.shape[1:2] == (length,) and not name.startswith("decoder_")
    }
    try:
        pairs = list(zip(run(module, [whole]), run(module, [cut]), strict=True))
        axes = [tuple(np.flatnonzero(np.not_equal(a.shape, b.shape)).tolist()) for a, b in pairs]
    except Exception:
        return None
    for (padded, unpadded), own in zip(pairs, axes, strict=True):
        kept = padded[tuple(real if axis in own else slice(None) for axis in range(padded.ndim))]
        if kept.shape != unpadded.shape or any(padded.shape[axis] != length for axis in own):
            return None
        if not (trusted or outputs_agree(unpadded, kept, TOLERANCE)):
            return None
    # An output of the batch as a whole has no row for each example, so all of it is compared.
    return [own if len(padded) == 2 else () for (padded, _), own in zip(pairs, axes, strict=True)]
