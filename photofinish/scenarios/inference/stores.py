"""Encodes a model's chosen examples, and stores them for its rows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from photofinish.datasets import samples
from photofinish.datasets.free_shapes import padded_size, size_of
from photofinish.datasets.store import Store, readable, write_examples
from photofinish.errors import InputError
from photofinish.loading import sources
from photofinish.loading.sampling import Chosen, take
from photofinish.request import Request
from photofinish.scenarios.inference.encoding import Encoding
from photofinish.scenarios.inference.task_data import FoundTask


@dataclass(frozen=True, kw_only=True)
class Stores:
    """The stored examples. `kept` has the positions of the scored items that could be read.

    Unless a variant `needs_calibration`, those examples change nothing that other rows depend on.
    """

    inputs: Store
    calibration: Store | None
    kept: list[int]
    needs_calibration: bool

    @property
    def windows(self) -> list[int]:
        """How many examples each kept item has. The examples of any probes follow theirs."""
        return self.inputs.windows[: len(self.kept)]

    def of_kept(self, values: Sequence[Any]) -> list[Any]:
        return [values[position] for position in self.kept]


def write_stores(
    chosen: Chosen, encoding: Encoding, request: Request, needs_calibration: bool, folder: Path
) -> Stores:
    examples, free = chosen.scored, encoding.layout.free
    items = itertools.chain(examples.items, samples.probes(chosen.model.task, bool(free)))
    inputs, hashes = write_examples(folder / "inputs", items, encoding.encode, free)
    if not (kept := [i for i in range(len(examples.items)) if i not in inputs.unreadable]):
        raise sources.nothing_readable(examples.name, inputs.unreadable.get(0, "there is none"))
    calibration = None
    if chosen.calibration:
        calibration, _ = write_examples(
            folder / "calibration", chosen.calibration.items, encoding.encode, free, set(hashes)
        )
        if not calibration.count and request.calibration_data and needs_calibration:
            raise InputError(
                f"every calibration example ({chosen.calibration.name}) is also scored or "
                "unreadable; give --calibration-data other examples"
            )
        calibration = calibration if calibration.count else None
    if free:
        # A variant with one shape must take every example, also those that it calibrates on.
        calibrated = calibration.largest if calibration and needs_calibration else ()
        sizes = (inputs.largest, calibrated, encoding.min_size)
        largest = padded_size([each for each in sizes if each])
        fields = {k: (t, (*s[: -len(largest)], *largest)) for k, (t, s) in inputs.fields.items()}
        inputs = replace(inputs, fields=fields)
    return Stores(
        inputs=inputs, calibration=calibration, kept=kept, needs_calibration=needs_calibration
    )


def sorted_by_length(
    chosen: Chosen, found: FoundTask, encoding: Encoding
) -> tuple[Chosen, FoundTask]:
    """Orders the scored items from the smallest up, so that a batch needs little padding."""
    if not (free := encoding.layout.free):
        raise InputError("all examples have one shape, so leave out --sort-by-length")

    def area(index: int) -> int:
        for examples in encoding.encode(list(readable([chosen.scored.items[index]], {}))):
            if not isinstance(examples, str):
                return math.prod(size_of(examples[0], len(free.axes)))
        return 0

    order = sorted(range(len(chosen.scored.items)), key=area)
    truths = found.truths and [found.truths[index] for index in order]
    return replace(chosen, scored=take(chosen.scored, order)), replace(found, truths=truths)
