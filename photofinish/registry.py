"""The registry of backends, models and metrics, and the loading of plug-ins into it."""

import difflib
import fnmatch
import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from types import ModuleType

from photofinish.errors import InputError, one_line
from photofinish.interfaces import Backend, LanguageModel, Metric, Model, ModelRequest, Variant

ModelFactory = Callable[[ModelRequest], Model]
Language = Callable[[ModelRequest], LanguageModel | None]
# A result file cannot hold a larger number.
MAX_METRIC_LIMIT = 1e30


@dataclass(frozen=True)
class ModelEntry:
    name: str
    about: str
    aliases: tuple[str, ...]
    matches: Callable[[str], object] | None
    build: ModelFactory
    language: Language | None


_backends: list[Backend] = []
_models: dict[str, ModelEntry] = {}
_metrics: dict[str, Metric] = {}
# The file that registered each built-in model or variant, by its kind and name.
_built_in: dict[tuple[str, str], ModuleType] = {}


def register_backend(backend: Backend) -> None:
    taken = {variant.name for known in _backends for variant in known.variants}
    if twice := taken & {variant.name for variant in backend.variants}:
        raise ValueError(f"a variant named {min(twice)} is registered already")
    _backends.append(backend)


def register_metric(metric: Metric) -> None:
    if metric.name in _metrics:
        raise ValueError(f"a metric named {metric.name} is registered already")
    if not 0 <= metric.limit <= MAX_METRIC_LIMIT:
        raise ValueError(f"the metric {metric.name} needs a finite limit of 0 or more")
    _metrics[metric.name] = metric


def register_model(
    name: str,
    about: str,
    *,
    aliases: Sequence[str] = (),
    matches: Callable[[str], object] | None = None,
    language: Language | None = None,
) -> Callable[[ModelFactory], ModelFactory]:
    """Decorates a function that builds a model. With `matches`, it serves any name that passes.

    `language` is called first. It returns a `LanguageModel` if the model generates text.
    """

    def register(build: ModelFactory) -> ModelFactory:
        if name in _models:
            raise ValueError(f"a model named {name} is registered already")
        _models[name] = ModelEntry(name, about, tuple(aliases), matches, build, language)
        return build

    return register


def register_language_model(
    name: str, about: str, model: LanguageModel, *, aliases: Sequence[str] = ()
) -> None:
    @register_model(name, about, aliases=aliases, language=lambda _: model)
    def refuse(request: ModelRequest) -> Model:
        raise InputError(f"{name} only generates text; for --outputs, give {model.checkpoint}")


def load_plugins() -> None:
    """Imports every backend and model. Metrics are loaded apart, since they need no torch."""
    for group in ("photofinish.backends", "photofinish.models"):
        _load(package=group, group=group)


@functools.cache
def _load(package: str, group: str) -> None:
    """Imports the built-in plug-ins of `package`, and then the entry points of `group`."""
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if not found.name.startswith("_"):
            before = _registered()
            module = importlib.import_module(f"{package}.{found.name}")
            _built_in.update(dict.fromkeys(_registered() - before, module))
    for entry in entry_points(group=group):
        try:
            entry.load()
        except Exception as error:
            raise InputError(
                f"the plug-in {entry.value} does not load ({one_line(error)}); "
                "repair or uninstall it"
            ) from error


def _registered() -> set[tuple[str, str]]:
    names = (variant.name for each in _backends for variant in each.variants)
    return {("variant", name) for name in names} | {("model", name) for name in _models}


def preload_variant(name: str) -> bool:
    """Imports the libraries of a variant's rows. It gives False for a third party's variant."""
    return _preload("variant", name)


def preload_model(name: str) -> bool:
    """Imports the libraries of a model's rows. It gives False unless a built-in plug-in has it.

    This runs in the fork server, so it calls no third party's `matches`.
    """
    safe = [each for each in models() if not each.matches or ("model", each.name) in _built_in]
    found = _model_among(name, safe)
    return found is not None and _preload("model", found[1].name)


def _preload(kind: str, name: str) -> bool:
    """Calls the `preload` that a built-in plug-in has if it imports a large library only on use."""
    if preload := getattr(_built_in.get((kind, name)), "preload", None):
        preload(name)
    return (kind, name) in _built_in


def variants() -> dict[str, tuple[Backend, Variant]]:
    load_plugins()
    return {variant.name: (each, variant) for each in _backends for variant in each.variants}


def models() -> list[ModelEntry]:
    load_plugins()
    return list(_models.values())


def metrics() -> dict[str, Metric]:
    _load(package="photofinish.quality.metrics", group="photofinish.metrics")
    return dict(_metrics)


def find_metric(name: str) -> Metric:
    """Returns the metric of that name, in any letter case."""
    known = metrics()
    for each in (name, *known):
        if each in known and each.lower() == name.lower():
            return known[each]
    raise unknown("metric", name, list(known))


def select_variants(patterns: Sequence[str], among: Iterable[str] = ()) -> list[str]:
    """Returns the variant names that match, in the order of the patterns. `all` matches any."""
    names = list(among or variants())
    chosen: list[str] = []
    for pattern in patterns:
        matched = fnmatch.filter(names, re.sub("^all$", "*", pattern.lower()))
        if not matched:
            raise unknown("backend", pattern, names)
        chosen += matched
    return list(dict.fromkeys(chosen))


def find_model(name: str) -> tuple[str, ModelEntry]:
    """Returns the name that the model's rows carry, and the model's entry."""
    if found := _model_among(name, models()):
        return found
    raise unknown("model", name, [entry.name for entry in models()])


def _model_among(name: str, entries: Sequence[ModelEntry]) -> tuple[str, ModelEntry] | None:
    for entry in entries:
        if not entry.matches and name.lower() in (entry.name.lower(), *entry.aliases):
            return entry.name, entry
    try:
        for entry in entries:
            if entry.matches and entry.matches(name):
                return name, entry
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot look for the model {name} ({error}); check its path") from error
    return None


def unknown(kind: str, name: str, known: Sequence[str]) -> InputError:
    close = difflib.get_close_matches(name.lower(), known, n=1)
    guess = f" Did you mean {close[0]}?" if close else ""
    hint = ". A Hub id has its owner, as in openai-community/gpt2" if kind == "model" else ""
    return InputError(f"there is no {kind} {name!r}.{guess} Choose from: {', '.join(known)}{hint}")
