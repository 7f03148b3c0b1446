"""A model built for estimates, with no weights in memory, inside the worker that traces it."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from photofinish.datasets.store import preprocessed, readable
from photofinish.errors import InputError
from photofinish.estimation import fake_gpu, steps
from photofinish.estimation.trace import Case, Outline, Trace
from photofinish.interfaces import LanguageModel
from photofinish.loading.builder import built, language_model
from photofinish.loading.graph_models import check_has_layers
from photofinish.loading.hub import fetching
from photofinish.loading.language_models import load_config, load_model, source_of
from photofinish.loading.sampling import choose
from photofinish.request import Request
from photofinish.results.schema import LENGTHS, lengths_in_words
from photofinish.scenarios.generation.prepare import sweep_of
from photofinish.scenarios.training import objective, training_setup
from photofinish.scenarios.training.batches import DISTINCT_EXAMPLES
from photofinish.scenarios.training.prepare import check_language_flags, language_setup, with_shape


class WeightlessModel:
    """The request has one length or image size at most. Unless `weightless`, weights are made."""

    def __init__(self, name: str, request: Request, folder: Path, weightless: bool) -> None:
        fake_gpu.hide_gpus()
        os.chdir(request.folder or ".")
        self._name = name
        self._fixed: int | None = None
        request = replace(request, random_weights=True, examples=DISTINCT_EXAMPLES)
        language = language_model(name, request)
        self._outlines: list[Outline] = []
        if language and not request.train:
            self._generating(language, request)
        elif flags := request.flags_among(LENGTHS):
            raise InputError(f"{', '.join(flags)} is for generating text; give --seq-len instead")
        elif language:
            self._module, self._setup = language_setup(name, source_of(language, request), request)
            self._training(request)
        else:
            with _weightless() if weightless else contextlib.nullcontext():
                self._plain(with_shape(request), folder, weightless)

    def outlines(self) -> list[Outline]:
        return self._outlines

    def trace(self, place: int, case: Case) -> Trace:
        """Of the outline at that place."""
        outline = self._outlines[place]
        if outline.of == "generation":
            return steps.generation(self._module, self._sweep[place], case)
        if outline.of == "inference":
            return steps.inference(self._module, self._example, case)
        return steps.training(self._module, self._setups[place], case)

    def _generating(self, language: LanguageModel, request: Request) -> None:
        check_language_flags(self._name, request)
        if request.seq_len and request.prompt_tokens:
            raise InputError("--seq-len and --prompt-tokens both set the prompt; give one of them")
        source = source_of(language, request)
        request = replace(request, prompt_tokens=request.prompt_tokens or request.seq_len)
        with fetching(language.checkpoint):
            self._sweep = sweep_of(self._name, request, load_config(source, offline=False))
            self._module = load_model(source, torch.float32, fake_gpu.META, offline=False)
        for lengths in map(vars, self._sweep):
            self._outline("generation", lengths | {"case": lengths_in_words(lengths)})

    def _plain(self, request: Request, folder: Path, weightless: bool) -> None:
        model, source = built(self._name, request, weightless)
        self._module, self._fixed = model.module, model.batch_size
        check_has_layers(self._name, model.module)
        if request.train:
            self._setup = training_setup.for_model(self._name, model, source, request, folder)
            self._training(request)
            return
        chosen = choose(model, request, False, folder, source)
        items = list(itertools.islice(readable(chosen.scored.items, {}), DISTINCT_EXAMPLES))
        arrays = preprocessed(items, chosen.model.preprocess)
        self._example = {name: torch.from_numpy(array) for name, array in arrays.items()}
        shapes = {name: list(array.shape[1:]) for name, array in arrays.items()}
        self._outline("inference", {"input_shapes": shapes, "case": _in_words(shapes)})

    def _training(self, request: Request) -> None:
        training_setup.check_learns(self._name, self._module)
        setup, self._setups = self._setup, [self._setup]
        for given in (request.optimizers or ())[1:]:
            make = objective.optimizer_for(given, request.learning_rate)
            facts = setup.facts | {"optimizer": objective.title(given)}
            self._setups.append(replace(setup, optimizer=make, facts=facts))
        for each in self._setups:
            params = {key: each.facts[key] for key in ("input_shapes", "optimizer", "loss")}
            case = f"{_in_words(params['input_shapes'])}, {params['optimizer']}"
            self._outline("training", params | {"case": case})

    def _outline(self, of: str, params: dict[str, Any]) -> None:
        count = sum(each.numel() for each in self._module.parameters())
        outline = Outline(of=of, params=params, parameters=count, fixed_batch_size=self._fixed)
        self._outlines.append(outline)


@contextlib.contextmanager
def _weightless() -> Iterator[None]:
    """A parameter moves to `meta` as it is registered, before anything is written into it."""

    def moved(_: nn.Module, __: str, weight: nn.Parameter) -> Any:
        plain = type(weight) is nn.Parameter and not weight.is_meta
        return nn.Parameter(weight.to(fake_gpu.META), weight.requires_grad) if plain else None

    with register_module_parameter_registration_hook(moved):
        yield


def _in_words(shapes: dict[str, list[int]]) -> str:
    if tokens := shapes.get("input_ids"):
        return f"{tokens[-1]} tokens"
    return " and ".join("×".join(map(str, shape)) or "1" for shape in shapes.values())
