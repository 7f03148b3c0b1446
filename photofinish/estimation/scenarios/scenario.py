"""The record that describes an estimated scenario, and what its functions take and return."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from photofinish.datasets.source import Source
from photofinish.estimation.fake_gpu import META
from photofinish.estimation.trace import Case, Hardware, Trace
from photofinish.interfaces import LanguageModel, Model
from photofinish.loading.builder import built, with_shape
from photofinish.loading.graph_models import check_has_layers
from photofinish.request import Destination, Request

# A recipe's `bf16` is autocast, but where nothing is trained `eager-bf16` means cast weights.
FORWARD_ONLY_NAMES = {
    "fp16": "mixed-fp16",
    "bf16": "mixed-bf16",
    "pure-fp16": "fp16",
    "pure-bf16": "bf16",
}


@dataclass(frozen=True, kw_only=True)
class ModelToEstimate:
    """A model that `photofinish estimate` was asked about.

    `language` is set for a language model. `folder` takes temporary files. Unless `weightless` is
    set, the model is built with real weights.
    """

    name: str
    language: LanguageModel | None
    request: Request
    folder: Path
    weightless: bool

    def building(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context that moves each new parameter to `meta` before it is initialized."""

        def to_meta(_: nn.Module, __: str, weight: nn.Parameter) -> Any:
            plain = type(weight) is nn.Parameter and not weight.is_meta
            return nn.Parameter(weight.to(META), weight.requires_grad) if plain else None

        if not self.weightless:
            return contextlib.nullcontext()
        return register_module_parameter_registration_hook(to_meta)

    def build(self) -> tuple[Model, Source | None, Request]:
        """Builds a model that is not a language model. Call it inside `building`.

        Also returns the model's data, and the request with its input shape filled in.
        """
        request = with_shape(self.request)
        model, source = built(self.name, request, self.weightless)
        check_has_layers(self.name, model.module)
        return model, source, request


@dataclass(frozen=True, kw_only=True)
class Step:
    """One step of `module` that can be traced for any case. `params` go into its rows."""

    module: nn.Module
    params: dict[str, Any]
    trace: Callable[[Case], Trace]
    fixed_batch_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class EstimatedScenario:
    """All that estimates and preflights know about a scenario.

    `steps` builds a model for `photofinish estimate`, and returns a step for each setting that is
    swept. `trace_row` traces a job's `eager_spec` for a preflight. `for_language_models` names the
    scenario that estimates a language model in this one's place. `precision_names` has the
    precisions that its rows spell differently from a recipe.

    `own_flags` lists those of the given flags that only this scenario takes. Any other scenario
    refuses them, with `own_flags_advice` as the rest of the message.
    """

    name: str
    steps: Callable[[ModelToEstimate], list[Step]]
    trace_row: Callable[[Any, Hardware], Trace]
    precision_names: Mapping[str, str]
    for_language_models: str | None = None
    own_flags: Callable[[Request, Destination], list[str]] = lambda request, destination: []
    own_flags_advice: str = ""


def shapes_in_words(shapes: dict[str, list[int]]) -> str:
    """Describes an example's input shapes, as in `128 tokens` or `3×224×224`."""
    if tokens := shapes.get("input_ids"):
        return f"{tokens[-1]} tokens"
    return " and ".join("×".join(map(str, shape)) or "1" for shape in shapes.values())
