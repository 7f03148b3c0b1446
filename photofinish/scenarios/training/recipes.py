"""The variants of a training step, as values with a name each."""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from photofinish.errors import InputError
from photofinish.request import MAX_WORKERS, STRATEGIES, Request

MIXED = ("fp16", "bf16")
PRECISIONS = ("fp32", "tf32", *MIXED)
PURE = ("pure-fp16", "pure-bf16")
# An estimate's precisions: there `bf16` is the whole model's, as it is in inference.
ESTIMATED = {
    **{"fp32": "fp32", "tf32": "tf32", "mixed": "bf16", "mixed-fp16": "fp16"},
    **{"fp16": "pure-fp16", "bf16": "pure-bf16"},
}
# As a name spells them, and the fields that they set.
OPTIONS = {
    "graphs": "graphs",
    "fused": "fused",
    "nhwc": "channels_last",
    "checkpointing": "checkpointing",
}
SWEPT = ("compile", "fused", "channels_last", "checkpointing", "workers")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """One variant of a step.

    `fp16` and `bf16` mean autocast over FP32 weights, and a `pure-` precision casts the weights.
    """

    precision: str = "fp32"
    compile: bool = False
    graphs: bool = False
    fused: bool = False
    channels_last: bool = False
    checkpointing: bool = False
    workers: int = 0
    strategy: str | None = None
    processes: int = 1

    @property
    def name(self) -> str:
        words = [f"{'compile' if self.compile else 'eager'}-{self.precision}"]
        words += [word for word, field in OPTIONS.items() if getattr(self, field)]
        if self.workers:
            words.append(f"workers{self.workers}")
        if self.strategy:
            words.append(f"{self.strategy}{self.processes}")
        return "+".join(words)

    @property
    def alone(self) -> Recipe:
        return replace(self, strategy=None, processes=1)

    @property
    def weights(self) -> str:
        return self.precision.removeprefix("pure-") if self.precision in PURE else "fp32"

    @property
    def autocast(self) -> str | None:
        return self.precision if self.precision in MIXED else None


def baseline(request: Request) -> Recipe:
    """Gives PyTorch's defaults, with the smallest number of loader workers that was asked for."""
    return Recipe(workers=min(request.workers or [0]))


def named(patterns: Iterable[str]) -> list[Recipe]:
    return [each for pattern in patterns for each in _matching(pattern)]


def swept(recipes: Iterable[Recipe], request: Request) -> list[Recipe]:
    """Gives each recipe in every position of the switches that its name has not set."""

    def varied(recipe: Recipe) -> Iterator[Recipe]:
        fields = [each for each in SWEPT if getattr(request, each) and not getattr(recipe, each)]
        for values in itertools.product(*(getattr(request, each) for each in fields)):
            yield replace(recipe, **dict(zip(fields, values, strict=True)))

    return [each for recipe in recipes for each in varied(recipe)]


def recipes_for(request: Request, on_gpu: bool, convolutional: bool) -> list[Recipe]:
    """Lists a run's recipes, with the baseline first.

    Unless a switch is given, a GPU also gets everything that is likely to help.
    """
    asked = named(request.backends or ())
    asked += [Recipe(precision=each.replace("mixed", "bf16")) for each in request.precisions or ()]
    if not asked:
        several = on_gpu and not request.processes
        asked = [Recipe(precision=each) for each in (PRECISIONS if several else ["fp32"])]
        if several and request.flags_among(SWEPT) in ([], ["--workers"]):
            best = Recipe(precision="bf16", compile=True, fused=True, channels_last=convolutional)
            asked.append(best)
    spread = (each for recipe in swept(asked, request) for each in _spread(recipe, request))
    return list(dict.fromkeys([baseline(request), *spread]))


def max_processes(request: Request) -> int:
    return max(each.processes for each in recipes_for(request, False, False))


def _spread(recipe: Recipe, request: Request) -> Iterator[Recipe]:
    """Yields the recipe in one plain process, as the base of its scaling, and then distributed."""
    yield recipe.alone
    if recipe.strategy:
        yield recipe
    elif request.processes:
        for strategy in request.strategies or STRATEGIES[:1]:
            for count in sorted(request.processes):
                yield replace(recipe, strategy=strategy, processes=count)


def _matching(pattern: str) -> Iterator[Recipe]:
    """Yields the recipes that match a pattern.

    A wildcard leaves out the pure precisions, unless it spells them out.
    """
    base, *words = pattern.lower().split("+")
    options: dict[str, Any] = {}
    for word in words:
        if (count := re.fullmatch("workers([0-9]{1,4})", word)) and int(count[1]) <= MAX_WORKERS:
            options["workers"] = int(count[1])
        elif spread := re.fullmatch(f"({'|'.join(STRATEGIES)})([1-9][0-9]{{0,3}})", word):
            options |= {"strategy": spread[1], "processes": int(spread[2])}
        elif word in OPTIONS:
            options[OPTIONS[word]] = True
        else:
            raise InputError(
                f"there is no training option +{word}; choose from +{', +'.join(OPTIONS)}, "
                f"+ddpN, +fsdpN and +workers1 to +workers{MAX_WORKERS}"
            )
    bases = itertools.product((False, True), PURE if "pure" in base else PRECISIONS)
    known = [Recipe(precision=precision, compile=compiled) for compiled, precision in bases]
    found = [each for each in known if base == "all" or fnmatch.fnmatch(each.name, base)]
    if not found:
        raise InputError(
            f"there is no training variant {base!r}; write eager- or compile-, and one of "
            f"{', '.join([*PRECISIONS, *PURE])}"
        )
    return (replace(each, **options) for each in found)
