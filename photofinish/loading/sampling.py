"""Chooses the examples that a run scores, and the separate ones that it calibrates on."""

import contextlib
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from photofinish.datasets import samples
from photofinish.datasets.data_spec import DataSpec, resolve
from photofinish.datasets.labels import class_indices
from photofinish.datasets.source import Lazy, Source, Targets
from photofinish.interfaces import Examples, Model
from photofinish.loading import sources
from photofinish.loading.class_matching import NO_CLASS_SCORES, Labelled, labelled
from photofinish.request import Request
from photofinish.storage.paths import shortest

SAMPLE_EXAMPLES = 128
CALIBRATION_EXAMPLES = 64
SET_ASIDE_SHARE = 0.1
# A rare class gets this many examples, where the data has them and the sample has room.
MIN_PER_CLASS = 32
MIN_SPARE_EXAMPLES = 16
# With "if spare", calibration gets only real examples that would not be scored anyway.
Calibrate = bool | Literal["if spare"]


@dataclass(frozen=True)
class Chosen:
    """The examples for a run, and the model as adapted to them.

    `model` has classes from the data if it had none of its own, and `assumed` says how they were
    named. `calibration` is None if it was not asked for, or if no example can be set aside.
    `available` counts all examples of the data, and `class_counts` counts those of each class.
    `targets` has the scored examples' labels if those are not classes of the model.
    """

    model: Model
    scored: Examples
    calibration: Examples | None
    notes: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    assumed: str | None = None
    scores_output: int = 0
    available: int = 0
    class_counts: dict[int, int] | None = None
    targets: Targets | None = None


def choose(
    model: Model,
    request: Request,
    calibrate: Calibrate,
    scratch: Path,
    source: Source | None = None,
) -> Chosen:
    """Choose the examples to score and to calibrate on.

    A given `source` replaces any other data.
    """
    notes = []
    if model.examples and not source and (request.data or request.calibration_data):
        if request.data or not isinstance(model.examples.items, Lazy):
            notes.append("This model brings its own examples, so it leaves the given data aside.")
            request = replace(request, data=None, calibration_data=None)
    elif not (model.examples or source or request.data) and (found := sources.find_imagenet(model)):
        notes.append(f"Scoring on {shortest(Path(found))}, found in the data folder.")
        request = replace(request, data=found)

    if data := resolve(request.data, request):
        model = sources.adapted_to(model, data)
        source = sources.read(data, model, request, scratch, train=False)
    if source:
        known = labelled(source, model, request)
        notes += [*source.notes, *known.notes]
    else:
        known = Labelled(model, model.examples or samples.examples(model.task, SAMPLE_EXAMPLES, 0))
    model, pool = known.model, known.examples
    order = stratified_order([None] * len(pool.items) if pool.labels is None else pool.labels)
    calibration = None
    if calibrate is True or (calibrate and (source or request.calibration_data or model.examples)):
        calibration = _separate_calibration(model, data, request, scratch, synthetic=source is None)
    size = request.max_examples() or len(order)
    counts = _class_counts(source, known, request) if request.sample_every_class else None
    if counts and request.examples is None:
        size = max(size, len(counts))
    count = min(CALIBRATION_EXAMPLES, max(1, len(order) - size, int(len(order) * SET_ASIDE_SHARE)))
    if calibrate == "if spare":
        count = min(count, len(order) - size)
        calibrate = count >= MIN_SPARE_EXAMPLES and bool(source or model.examples)
    sets_aside = calibrate and calibration is None and count < len(order)
    size = min(size, len(order) - count if sets_aside else len(order))
    if counts and pool.labels is not None:
        order = with_every_class(order, pool.labels, size)
        if size < len(counts):
            notes.append(f"{size} examples cannot cover all {len(counts)} classes; score more.")
    if sets_aside:
        aside = replace(pool, name=f"{count} examples set aside from {pool.name}")
        calibration = take(aside, order[-count:])
    return Chosen(
        model=model,
        scored=take(pool, order[:size]),
        calibration=calibration,
        notes=notes,
        unreadable=source.unreadable if source else [],
        assumed=known.assumed,
        scores_output=known.scores_output
        if request.scores_output is None
        else request.scores_output,
        available=len(pool.items),
        class_counts=counts,
        targets=_targets(source, order[:size]) if pool.labels is None else None,
    )


def _targets(source: Source | None, indices: Sequence[int]) -> Targets | None:
    """Return the labels of some examples as numbers where they all are, and otherwise as text."""
    if source and source.targets:
        return replace(source.targets, values=[source.targets.values[i] for i in indices])
    if not (source and source.labels):
        return None
    values: list[Any] = [source.labels[index] for index in indices]
    with contextlib.suppress(ValueError):
        values = list(map(float, values))
        values = list(map(int, values)) if all(map(float.is_integer, values)) else values
    return Targets(values, NO_CLASS_SCORES)


def with_every_class(order: Sequence[int], labels: Sequence[int], size: int) -> list[int]:
    """Move examples of rare classes into the first `size` of the order, and change nothing else."""
    wanted = min(max(size // (2 * len(set(labels))), 1), MIN_PER_CLASS)
    seen: Counter[int] = Counter()
    rank = {}
    for index in order:
        rank[index] = min(seen[labels[index]], wanted)
        seen[labels[index]] += 1
    sample = set(sorted(order, key=rank.__getitem__)[:size])
    return sorted(order, key=lambda index: index not in sample)


def class_weights(labels: Sequence[int], counts: Mapping[int, int]) -> list[float]:
    """Return how many of the data's examples each sampled one stands for."""
    sampled = Counter(labels)
    return [counts[label] / sampled[label] for label in labels]


def _class_counts(
    source: Source | None, known: Labelled, request: Request
) -> dict[int, int] | None:
    """Count each class in the whole data, of which the source may already be a sample."""
    if known.examples.labels is None:
        return None
    present = Counter(map(int, known.examples.labels))
    if not (source and source.label_counts):
        return dict(present)
    labels = sorted(source.label_counts.keys() & (source.labels or ()))
    indices = class_indices(labels, known.model.classes, source.name, request.label_map)
    counts: Counter[int] = Counter()
    for label, index in zip(labels, indices, strict=True):
        if index is not None:
            counts[index] += source.label_counts[label]
    return dict(counts | present)


def stratified_order(labels: Sequence[Hashable]) -> list[int]:
    """Return a seeded shuffle in which every prefix and suffix holds the classes in proportion."""
    rng = random.Random(0)
    members = defaultdict(list)
    for index, label in enumerate(labels):
        members[label].append(index)
    sort_keys = [0.0] * len(labels)
    for indices in members.values():
        rng.shuffle(indices)
        offset = rng.random()
        for rank, index in enumerate(indices):
            sort_keys[index] = (rank + offset) / len(indices)
    return sorted(range(len(labels)), key=sort_keys.__getitem__)


def take(examples: Examples, indices: Sequence[int]) -> Examples:
    labels = None if examples.labels is None else [examples.labels[index] for index in indices]
    return replace(examples, items=Lazy(examples.items.__getitem__, indices), labels=labels)


def _separate_calibration(
    model: Model, scored: DataSpec | None, request: Request, scratch: Path, synthetic: bool
) -> Examples | None:
    """Return calibration examples that are not taken from the scored ones, if there are any."""
    data = resolve(request.calibration_data, request)
    if not data and scored and sources.has_train_split(scored):
        data = scored
    if data:
        source = sources.read(data, model, request, scratch, train=True)
        order = stratified_order(source.labels or [None] * len(source.items))[:CALIBRATION_EXAMPLES]
        name = f"{len(order)} examples of {source.name}"
        return take(Examples(name=name, items=source.items), order)
    if model.examples or not synthetic:
        return model.calibration
    return samples.examples(model.task, CALIBRATION_EXAMPLES // 2, seed=1)
