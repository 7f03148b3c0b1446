"""`--dry-run`: the rows that requests ask for, found without building a model."""

import contextlib
import functools
import itertools
import json
import os
import platform
import re
from collections.abc import Iterator, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

import photofinish
from photofinish import registry
from photofinish.interfaces import Variant
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer
from photofinish.report.text import one_line
from photofinish.request import BASELINE, MADE_UP, Request
from photofinish.results.schema import lengths_in_words
from photofinish.scenarios.copyout import layouts
from photofinish.scenarios.training.recipes import recipes_for
from photofinish.storage import cache
from photofinish.system.packages import versions


class Line(NamedTuple):
    scenario: str
    model: str
    variant: str
    device: str
    case: str


def table(lines: Sequence[Line]) -> str:
    """By hand, since tabulate takes over a second for 10,000 lines."""
    shown = functools.cache(one_line)
    cells = [Line._fields, *(list(map(shown, line)) for line in lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def lines_of(request: Request) -> Iterator[Line]:
    known = names()
    devices = dict.fromkeys(known["auto"] if each == "auto" else each for each in request.devices)
    for name, generates in dict(_model(each, request) for each in request.models).items():
        for device in devices:
            scenario, variants, cases = _asked(name, generates, request, device, list(devices))
            for case, variant in itertools.product(cases, variants):
                yield Line(scenario, name, variant, device, case)


@functools.cache
def names(running: ForkServer | None = None) -> dict[str, Any]:
    """The plug-ins' names take seconds of imports to learn, so they are kept in the cache."""

    def make(folder: Path) -> None:
        with contextlib.nullcontext(running) if running else ForkServer() as server:
            (folder / "names.json").write_text(server.call(Call("photofinish.system.doctor:names")))

    groups = ("backends", "models")
    files = (f for top in photofinish.__path__ for g in groups for f in Path(top, g).rglob("*.py"))
    key = [
        *(platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), versions()),
        sorted((file.name, file.stat().st_mtime) for file in files),
        sorted(each.value for g in groups for each in entry_points(group=f"photofinish.{g}")),
    ]
    found = json.loads((cache.entry("names", key, make).folder / "names.json").read_text())
    return found | {"variants": {each["name"]: Variant(**each) for each in found["variants"]}}


def _model(name: str, request: Request) -> tuple[str, bool]:
    """Its rows' name, and whether it is known to generate. Only a bare word can be checked here."""
    if found := names()["models"].get(name.lower()):
        return found[0], found[1] and not request.outputs
    bare = not (re.search("[/:.]", name) or Path(request.folder or ".", name).exists())
    if bare and not (request.copyout and name == MADE_UP):
        with ForkServer() as server:
            server.call(Call("photofinish.runs.dispatch:check", (request,)))
    return name, False


def _asked(
    name: str, generates: bool, request: Request, device: str, devices: Sequence[str]
) -> tuple[str, list[str], list[str]]:
    """The scenario, its variants and its cases."""
    if request.copyout:
        if name == MADE_UP:
            cases = [each.params["layout"] for each in layouts.made_up(request, device)]
        else:
            layouts.check_leaves_shapes_to(name, request)
            cases = ["each of its blocks"]
        return "copyout", layouts.methods_for(request), cases
    sizes = request.batch_sizes or request.usual_batch_sizes
    cases = [f"batch {each}" for each in (["auto"] if sizes == "auto" else sorted(set(sizes)))]
    if request.train:
        recipes = recipes_for(request, device != "cpu", convolutional=False)
        return "training", [each.name for each in recipes], cases
    generates, known = generates or request.generate, names()["variants"]
    baseline = (generates and request.baseline) or BASELINE
    variants = [
        each
        for each in registry.select_variants([baseline, *(request.backends or ["all"])], known)
        if each == baseline
        or registry.enters(known[each], device, devices, bool(request.backends), generates)
    ]
    if generates:
        lengths = [lengths_in_words(each) for each in request.lengths]
        return (
            "generation",
            variants,
            [", ".join(each[::-1]) for each in itertools.product(lengths, cases)],
        )
    pruned = ["", " pruned"] if request.prune else [""]
    return "inference", [each + how for each in variants for how in pruned], cases
