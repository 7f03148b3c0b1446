"""Which examples a run scores, and which others it calibrates on."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from photofinish.datasets import samples
from photofinish.datasets.source import Lazy, Source
from photofinish.folders import shortest
from photofinish.inference import sources
from photofinish.inference.labelling import Labelled, labelled
from photofinish.interfaces import Examples, Model
from photofinish.request import Request

SAMPLE_EXAMPLES = 128
CALIBRATION_EXAMPLES = 64
SET_ASIDE_SHARE = 0.1


@dataclass(frozen=True)
class Chosen:
    """`model` is as the data shows it to be, with its classes where it had none.

    `assumed` is how those were named. `calibration` is None also where no example can be spared.
    `available` counts all examples of the data.
    """

    model: Model
    scored: Examples
    calibration: Examples | None
    notes: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    assumed: str | None = None
    scores_output: int = 0
    available: int = 0


def choose(
    model: Model, request: Request, calibrate: bool, scratch: Path, source: Source | None = None
) -> Chosen:
    """A `source` that the caller has in hand takes the place of any other data."""
    notes = []
    if model.examples and not source and (request.data or request.calibration_data):
        if request.data or not isinstance(model.examples.items, Lazy):
            notes.append("This model brings its own examples, so it leaves the given data aside.")
            request = replace(request, data=None, calibration_data=None)
    elif not (model.examples or source or request.data) and (found := sources.find_imagenet(model)):
        notes.append(f"Scoring on {shortest(Path(found))}, found in the data folder.")
        request = replace(request, data=found)

    if request.data:
        model = sources.taking(model, request.data)
        source = sources.read(request.data, model, request, scratch, train=False)
    if source:
        known = labelled(source, model, request)
        notes += [*source.notes, *known.notes]
    else:
        known = Labelled(model, model.examples or samples.examples(model.task, SAMPLE_EXAMPLES, 0))
    model, pool = known.model, known.examples
    order = stratified_order([None] * len(pool.items) if pool.labels is None else pool.labels)
    calibration = None
    if calibrate:
        calibration = _separate_calibration(model, request, scratch, stand_ins=source is None)
    spare = len(order) - (request.most_examples() or len(order))
    count = min(CALIBRATION_EXAMPLES, max(1, spare, int(len(order) * SET_ASIDE_SHARE)))
    if calibrate and calibration is None and count < len(order):
        aside = replace(pool, name=f"{count} examples set aside from {pool.name}")
        order, calibration = order[:-count], take(aside, order[-count:])
    unreadable = source.unreadable if source else []
    scored = take(pool, order[: request.most_examples()])
    output = known.scores_output if request.scores_output is None else request.scores_output
    return Chosen(
        model, scored, calibration, notes, unreadable, known.assumed, output, len(pool.items)
    )


def stratified_order(labels: Sequence[Hashable]) -> list[int]:
    """A seeded shuffle in which every first or last part holds the classes in proportion."""
    rng = random.Random(0)
    members = defaultdict(list)
    for index, label in enumerate(labels):
        members[label].append(index)
    places = [0.0] * len(labels)
    for indices in members.values():
        rng.shuffle(indices)
        offset = rng.random()
        for rank, index in enumerate(indices):
            places[index] = (rank + offset) / len(indices)
    return sorted(range(len(labels)), key=places.__getitem__)


def take(examples: Examples, indices: Sequence[int]) -> Examples:
    labels = None if examples.labels is None else [examples.labels[index] for index in indices]
    return replace(examples, items=Lazy(examples.items.__getitem__, indices), labels=labels)


def _separate_calibration(
    model: Model, request: Request, scratch: Path, stand_ins: bool
) -> Examples | None:
    """Calibration examples that cost no scored one, if there are any."""
    data = request.calibration_data
    if not data and request.data and sources.has_train_split(request.data):
        data = request.data
    if data:
        source = sources.read(data, model, request, scratch, train=True)
        order = stratified_order(source.labels or [None] * len(source.items))[:CALIBRATION_EXAMPLES]
        name = f"{len(order)} examples of {source.name}"
        return take(Examples(name=name, items=source.items), order)
    if model.examples or not stand_ins:
        return model.calibration
    return samples.examples(model.task, CALIBRATION_EXAMPLES // 2, seed=1)
