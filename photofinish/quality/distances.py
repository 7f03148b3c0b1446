"""Measures how far an output lies from the reference's, reading a few examples at a time.

Masked values and padding are left out of every distance. They carry no answer, and their size
would otherwise hide a real error or invent one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from photofinish.measure.outputs import Output, Rows, rows_of
from photofinish.results.schema import Sketch

VALUES_AT_ONCE = 2**18
# A mask's fill value is at least this large, and a model uses few different ones.
MIN_FILL, MAX_FILLS = 100.0, 4
# A mask that is added to scores is usually -10,000 or lower.
MIN_ADDED_FILL = 9000.0
# Masks are often filled with the lowest number of their type, which in FP16 is just below this.
LOWEST_FP16 = -6e4
FILL_TOLERANCE = 0.05
SKETCH_SUMS = 32


@dataclass(frozen=True)
class Padding:
    """The padding of an output.

    `spans` holds each example's first and past-the-last real position along the `axes`.
    """

    spans: np.ndarray
    axes: tuple[int, ...]

    def real(self, start: int, shape: tuple[int, ...]) -> np.ndarray:
        """Marks the real values in a part of an output that begins at example `start`."""
        first, end = self.spans[start : start + shape[0]].T
        real = np.ones(shape, bool)
        for axis in self.axes:
            positions = np.arange(shape[axis])
            inside = (positions >= first[:, None]) & (positions < end[:, None])
            real &= np.expand_dims(inside, [i for i in range(1, len(shape)) if i != axis])
        return real


@dataclass(frozen=True, kw_only=True)
class Distance:
    """How far an output lies from the reference's.

    `error` covers all examples, and `worst` is the largest error of a single example.
    `non_finite` counts the examples with a NaN, or with an infinity that the reference lacks.
    `unmasked` counts those with an ordinary value where the reference has a mask.
    """

    error: float
    worst: float
    cosine: float
    non_finite: int
    unmasked: int


def distance(output: Output, reference: Output, padding: Padding | None = None) -> Distance:
    """Measures an output's error, relative to how much the reference varies between examples.

    Relative to the reference's size, a constant would pass wherever outputs share a large offset.
    """
    cutoff = _mask_cutoff(reference, padding)
    norms, products, non_finite, unmasked = [], [], 0, 0
    for (ours, _), (theirs, real) in zip(parts(output), parts(reference, padding), strict=True):
        masked = real & (np.abs(theirs) >= cutoff)
        ordinary = real & ~masked
        broken = (ordinary & ~np.isfinite(ours)) | (masked & np.isnan(ours))
        non_finite += int(broken.any(axis=1).sum())
        if masked.any():
            unmasked += int((masked & ~_same_mask(ours, theirs)).any(axis=1).sum())
        compared = ordinary & np.isfinite(ours) & np.isfinite(theirs)
        ours, theirs = np.where(compared, ours, 0), np.where(compared, theirs, 0)
        norms.append(np.linalg.norm(ours - theirs, axis=1))
        products.append([(ours * theirs).sum(1), (ours**2).sum(1), (theirs**2).sum(1)])
    errors = np.concatenate(norms) / _spread(reference, padding, cutoff)
    return Distance(
        error=float(np.sqrt(np.square(errors).mean())),
        worst=float(errors.max()),
        cosine=_mean_cosine(np.hstack(products), scalars=width(output) == 1),
        non_finite=non_finite,
        unmasked=unmasked,
    )


def output_error(output: Output, reference: Output, padding: Padding | None = None) -> float:
    """Returns the error as one number, which is infinite if the shapes or the masks differ."""
    if output.shape != reference.shape:
        return math.inf
    found = distance(output, reference, padding)
    return math.inf if found.non_finite or found.unmasked else found.error


def outputs_agree(ours: Any, theirs: Any, tolerance: float) -> bool:
    """Tells whether two arrays differ by at most a share of the second's norm, masks aside."""
    if np.shape(ours) != np.shape(theirs):
        return False
    ours, theirs = (np.asarray(each, np.float64) for each in (ours, theirs))
    cutoff = _mask_cutoff(np.atleast_1d(theirs), None)
    masked = np.abs(theirs) >= cutoff
    ordinary = ~masked & ~(np.isnan(ours) & np.isnan(theirs))
    error = np.linalg.norm(ours[ordinary] - theirs[ordinary])
    near = error <= tolerance * np.linalg.norm(theirs[ordinary])
    return bool(near and _same_mask(ours[masked], theirs[masked]).all())


def sketch(output: Output, examples: int) -> Sketch:
    """Folds the first examples of an output into a few numbers that a result file can hold."""
    cutoff = _mask_cutoff(output, None)
    scale = min(max(_spread(output, None, cutoff) * math.sqrt(examples), 1e-30), 1e30)
    decimals = 7 - math.floor(math.log10(scale))
    return Sketch(
        examples=examples,
        scale=scale,
        cutoff=cutoff if math.isfinite(cutoff) else None,
        sums=[
            round(float(each), decimals) for each in _folded(rows_of(output, 0, examples), cutoff)
        ],
    )


def error_from_sketch(output: Rows, stored: Sketch) -> float:
    """Estimates the output error between an output and the one that was sketched."""
    if len(output) < stored.examples or len(stored.sums) != SKETCH_SUMS:
        return math.inf
    sums = _folded(output[: stored.examples], stored.cutoff or math.inf)
    return float(np.linalg.norm(sums - stored.sums) / stored.scale)


def width(output: Output) -> int:
    return math.prod(output.shape[1:])


def parts(
    output: Output, padding: Padding | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields a few examples at a time, each as one row, with the marks of their real values."""
    step = math.ceil(VALUES_AT_ONCE / max(width(output), 1))
    for start in range(0, len(output), step):
        part = output[start : start + step]
        real = padding.real(start, part.shape) if padding else np.ones(part.shape, bool)
        rows = (len(part), width(output))
        yield part.reshape(rows).astype(np.float64), real.reshape(rows)


def _spread(reference: Output, padding: Padding | None, cutoff: float) -> float:
    """Returns the root mean square distance from the mean, or the size if nothing varies."""

    def ordinary() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for part, real in parts(reference, padding):
            kept = real & (np.abs(part) < cutoff)
            yield np.where(kept, part, 0), kept

    totals: Any = sum(np.stack([part.sum(0), kept.sum(0)]) for part, kept in ordinary())
    mean = totals[0] / np.maximum(totals[1], 1)
    variance = sum(np.square((part - mean) * kept).sum() for part, kept in ordinary())
    spread = math.sqrt(variance / len(reference))
    size = math.sqrt((variance + np.square(mean) @ totals[1]) / len(reference))
    rounding = 1e-12 if np.dtype(reference.dtype).itemsize == 8 else 1e-5
    return spread if spread > rounding * size else size or 1.0


def _mask_cutoff(reference: Output, padding: Padding | None) -> float:
    """Returns the magnitude from which values count as masks. Infinities are always masks.

    Finite masks lie a power of ten or more beyond all other values. They either repeat exactly,
    or are large negative numbers that were added to ordinary values in some examples only.
    """

    def finite() -> Iterator[np.ndarray]:
        for part, real in parts(reference, padding):
            yield np.where(real & np.isfinite(part), part, 0)

    if not any((np.abs(part) >= MIN_FILL).any() for part in finite()):
        return math.inf
    decades = {int(d) for p in finite() for d in np.unique(np.floor(np.log10(np.abs(p[p != 0]))))}
    gaps = (each for each in sorted(decades)[1:] if each - 1 not in decades)
    for cutoff in (10.0**each / 2 for each in gaps if 10.0**each >= MIN_FILL):
        exact: set[float] = set()
        rough: set[float] = set()
        masked_examples: Any = 0
        for part in finite():
            large = np.abs(part) >= cutoff
            values = np.unique(part[large])
            exact.update(values[: MAX_FILLS + 1])
            rough.update(np.unique(np.round(np.log(np.abs(values)) / 0.2)))
            masked_examples += large.sum(axis=0)
            if (values > -MIN_ADDED_FILL).any():
                rough.add(math.inf)
        sometimes = ((masked_examples > 0) & (masked_examples < len(reference))).any()
        added = sometimes and math.inf not in rough and len(rough) <= MAX_FILLS
        if added or len(exact) <= min(MAX_FILLS, masked_examples.sum() // 2):
            return cutoff
    return math.inf


def _same_mask(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Marks the masks that match. A narrower type may round a fill value or make it infinite."""
    lowest = (ours <= LOWEST_FP16) & (theirs <= LOWEST_FP16)
    overflowed = np.isposinf(ours) & (theirs > -LOWEST_FP16)
    return np.isclose(ours, theirs, rtol=FILL_TOLERANCE) | lowest | overflowed


def _mean_cosine(products: np.ndarray, scalars: bool) -> float:
    """Averages the examples' cosines. Examples that are single numbers form one vector together."""
    product, ours, theirs = products.sum(1, keepdims=True) if scalars else products
    both_zero = (ours == theirs).astype(float)
    lengths = np.sqrt(ours * theirs)
    return float(np.divide(product, lengths, out=both_zero, where=lengths > 0).mean())


def _folded(output: Rows, cutoff: float) -> np.ndarray:
    """Adds each value, with a random sign, to a random sum. This is a count sketch.

    Result files store these sums, so they use the generator whose stream NumPy never changes.
    """
    sums, generator = np.zeros(SKETCH_SUMS), np.random.RandomState(0)
    for example in output:
        values = np.ravel(example).astype(np.float64)
        values = np.where(np.abs(values) < cutoff, values, 0)
        draws = generator.randint(2 * SKETCH_SUMS, size=len(values), dtype=np.int32)
        sums += np.bincount(draws // 2, values * (draws % 2 * 2 - 1), SKETCH_SUMS)
    return sums
