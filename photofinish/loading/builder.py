"""Builds the `Model` that a run measures, from its name and the options about it."""

import dataclasses
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from photofinish import registry
from photofinish.datasets import samples
from photofinish.datasets.preprocessing import Images
from photofinish.datasets.source import Source
from photofinish.datasets.store import preprocessed
from photofinish.errors import InputError, one_line
from photofinish.interfaces import LanguageModel, Model, ModelRequest
from photofinish.loading import live, modules
from photofinish.loading.graph_models import graph_operators, saved_in_training
from photofinish.loading.weights import load_weights
from photofinish.request import Request

NORM_CALIBRATION_EXAMPLES = 16
# These layers compute something else in training mode.
MODE_DEPENDENT_LAYERS = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)


@dataclasses.dataclass(frozen=True)
class Original:
    """A module in the types that it came in.

    `in_training` says that the caller had it in training mode.
    """

    module: torch.nn.Module
    in_training: bool


def model_request(name: str, request: Request) -> ModelRequest:
    options = [field.name for field in dataclasses.fields(ModelRequest) if field.name != "name"]
    return ModelRequest(name=name, **{option: getattr(request, option) for option in options})


def with_shape(request: Request) -> Request:
    """Turn `--seq-len` or `--image-size` into the `--input-shape` that it is short for."""
    if len(flags := request.flags_among(["input_shape", "seq_len", "image_size"])) > 1:
        raise InputError(f"{' and '.join(flags)} each set the input's shape; give one of them")
    images = request.image_size and (3, *request.image_size * 2)
    shape = request.input_shape or request.seq_len or images
    return dataclasses.replace(request, input_shape=shape)


def language_model(name: str, request: Request) -> LanguageModel | None:
    """Return the language model that `name` means, or None if it is not to generate text.

    `--outputs` asks for one forward pass, even of a model that could generate.
    """
    language = None if request.live else registry.find_model(name)[1].language
    found = language(model_request(name, request)) if language and not request.outputs else None
    if found and request.steps:
        raise _no_denoiser(name)
    return found


def _no_denoiser(name: str) -> InputError:
    return InputError(
        f"--steps is for the denoiser of a Diffusers checkpoint, unlike {name}; leave it out"
    )


def build_model(name: str, request: Request) -> tuple[Model, Source | None]:
    """Build a model for inference, in FP32."""
    model, source, _ = build_with_original(name, request)
    return model, source


def build_with_original(name: str, request: Request) -> tuple[Model, Source | None, Original]:
    """Build a model for inference in FP32, and also return it in the types that it came in."""
    model, source = _as_given(name, request, weightless=False)
    in_training = any(
        isinstance(each, MODE_DEPENDENT_LAYERS) and each.training for each in model.module.modules()
    )
    # A module that overrides `train` may not return itself from `eval`.
    (given := model.module).eval()
    if saved_in_training(given):
        raise InputError(f"{name} was saved in training mode; call .eval(), and save it again")
    for parameter in given.parameters():
        parameter.requires_grad_(False)
    # Random weights are cast in place: they have no answers to lose, and their batch norms are
    # about to change.
    module = given.float() if model.random_weights else modules.in_fp32(given)
    model = dataclasses.replace(model, module=module)
    if model.random_weights and not (
        model.task == "tensor" and request.data and not model.examples
    ):
        examples = model.calibration or model.examples
        examples = examples or samples.examples(model.task, NORM_CALIBRATION_EXAMPLES, 2)
        arrays = preprocessed(list(examples.items[:128]), model.preprocess)
        modules.calibrate_batch_norm(module, {k: torch.from_numpy(a) for k, a in arrays.items()})
    return model, source, Original(given, in_training=in_training and bool(request.live))


def built(name: str, request: Request, weightless: bool = False) -> tuple[Model, Source | None]:
    """Build a model in FP32 and eval mode. A `weightless` one may stay on the `meta` device."""
    model, source = _as_given(name, request, weightless)
    if others := set(modules.float_types(model.module)) - {torch.float32}:
        print(f"{name} has weights in {type_names(others)}; they become FP32.", file=sys.stderr)
    model.module.float().eval()
    return model, source


def type_names(dtypes: Iterable[torch.dtype]) -> str:
    return " and ".join(sorted(str(each).removeprefix("torch.") for each in dtypes))


def _as_given(name: str, request: Request, weightless: bool) -> tuple[Model, Source | None]:
    """Build a model and load its weights. A model from the Python API may come with its data."""
    torch.manual_seed(0)
    asked = model_request(name, request)
    try:
        if request.live:
            model, source = live.take_over(Path(request.live), asked)
        else:
            model, source = registry.find_model(name)[1].build(asked), None
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot build {name} ({one_line(error)}); --verbose shows where it failed"
        ) from error
    if request.steps and getattr(model.module, "denoising_steps", None) != request.steps:
        raise _no_denoiser(name)
    if not weightless:
        model.module.cpu()
    if any(map(torch.nn.parameter.is_lazy, model.module.parameters())):
        raise InputError(f"{name} has lazy layers with no weights yet; call it once on an input")
    if any(each.startswith("quantized::") for each in graph_operators(model.module)):
        raise InputError(f"{name} is quantized already, and a baseline is FP32; give the original")
    if request.weights:
        if model.checkpoint != request.weights:
            load_weights(model.module, request.weights, request.allow_pickle)
        checkpoint = Path(request.weights).name
        model = dataclasses.replace(model, checkpoint=checkpoint, random_weights=False)
    if request.outputs:
        model = dataclasses.replace(model, classifies=request.outputs == "classes")
    return _with_image_options(model, request), source


def _with_image_options(model: Model, request: Request) -> Model:
    given = {name: getattr(request, name) for name in ("mean", "std", "crop_share")}
    if not (given := {name: value for name, value in given.items() if value is not None}):
        return model
    if not isinstance(model.preprocess, Images):
        raise InputError(
            "--mean, --std and --crop-share are for images that photofinish preprocesses itself; "
            "give --data with images, or leave them out"
        )
    images = dataclasses.replace(model.preprocess, **given)
    if not {len(images.mean), len(images.std)} <= {1, images.shape[0]}:
        raise InputError(f"--mean and --std take one value, or one for each of {images.shape[0]}")
    return dataclasses.replace(model, preprocess=images)
