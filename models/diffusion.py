"""Loads the denoiser (UNet or transformer) of a Diffusers checkpoint, and has two built in."""

import contextlib
import dataclasses
import importlib
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from photofinish import InputError, Model, ModelRequest, register_model
from photofinish.datasets.preprocessing import Input
from photofinish.loading.adapters import from_inputs
from photofinish.loading.hub import fetching
from photofinish.system.packages import install_extra

PREFIX = re.compile("(?i)diffusers:")
PARTS = ("unet", "transformer")
CONVOLUTIONAL = ("UNet2DModel", "UNet2DConditionModel")
TRANSFORMERS = ("DiTTransformer2DModel", "PixArtTransformer2DModel", "SD3Transformer2DModel")
# A prompt has CLIP's number of tokens, and a latent's side is an eighth of its image's.
PROMPT_TOKENS, PIXELS_PER_LATENT = 77, 8
SDXL_TIME_IDS = 6
# Each built-in model has a title, a checkpoint, a denoiser config and a scheduler config.
BUILT_IN: dict[str, tuple[str, str, dict[str, Any], dict[str, Any]]] = {
    "sd15": (
        "Stable Diffusion 1.5's UNet",
        "stable-diffusion-v1-5/stable-diffusion-v1-5",
        {"_class_name": "UNet2DConditionModel", "sample_size": 64, "cross_attention_dim": 768},
        {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"},
    ),
    "dit": (
        "DiT-XL/2, a diffusion transformer",
        "facebook/DiT-XL-2-256",
        {"_class_name": "DiTTransformer2DModel", "out_channels": 8},
        {},
    ),
}
# A step is (timestep, a, b), and computes `sample = a * sample + b * prediction`.
Step = tuple[float, float, float]


class Denoiser(nn.Module):
    """Gives one prediction at the given timestep, or follows a `schedule`.

    It then gives the denoised sample and the first prediction. Much of that sample is the input's
    own noise, which would hide a broken network from the output check.
    """

    def __init__(self, network: nn.Module, channels: int, schedule: Sequence[Step] = ()) -> None:
        super().__init__()
        self.network, self.channels, self.schedule = network, channels, list(schedule)
        self.denoising_steps = len(schedule)

    def forward(self, sample: Tensor, **conditions: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if not self.schedule:
            return self._predict(sample, **conditions)
        first = None
        for time, of_sample, of_prediction in self.schedule:
            timestep = torch.full((sample.shape[0],), time, device=sample.device)
            prediction = self._predict(sample, timestep=timestep, **conditions)
            sample = of_sample * sample + of_prediction * prediction
            first = prediction if first is None else first
        assert first is not None
        return sample, first

    def _predict(self, sample: Tensor, **conditions: Any) -> Tensor:
        if "time_ids" in conditions:
            added = {name: conditions.pop(name) for name in ("text_embeds", "time_ids")}
            conditions["added_cond_kwargs"] = added
        elif getattr(self.network, "use_additional_conditions", False):
            # PixArt's largest models are told the image's size in pixels.
            height, width = (PIXELS_PER_LATENT * each for each in sample.shape[2:])
            ones = torch.ones_like(sample[:, 0, 0, :1])
            conditions["added_cond_kwargs"] = {
                "resolution": torch.cat([height * ones, width * ones], 1),
                "aspect_ratio": height / width * ones,
            }
        # A model that learns its variance returns it in extra channels, which are dropped.
        return self.network(sample, **conditions, return_dict=False)[0][:, : self.channels]


def preload(name: str) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("diffusers.models.modeling_utils")


def _diffusers() -> Any:
    try:
        return importlib.import_module("diffusers")
    except ImportError:
        raise InputError(f"Diffusers is not installed; {install_extra('diffusers')}") from None


def _is_checkpoint(name: str) -> bool:
    folder = Path(name).expanduser()
    config = folder / "config.json"
    is_denoiser = config.is_file() and b'"_diffusers_version"' in config.read_bytes()
    return bool(PREFIX.match(name)) or (folder / "model_index.json").is_file() or is_denoiser


@register_model(
    "diffusers:OWNER/NAME",
    "the denoiser of a Diffusers checkpoint, from the Hub or a local folder",
    matches=_is_checkpoint,
)
def checkpoint(request: ModelRequest) -> Model:
    return _from_checkpoint(str(Path(PREFIX.sub("", request.name)).expanduser()), request)


def _built_in(
    name: str, config: dict[str, Any], noise: dict[str, Any], request: ModelRequest
) -> Model:
    if not (request.random_weights or request.weights):
        return _from_checkpoint(name, request)
    return _model(_class_of(config).from_config(config), noise, request, None)


def _from_checkpoint(name: str, request: ModelRequest) -> Model:
    """Loads a pipeline's denoiser and its scheduler's settings, or a denoiser saved alone."""
    diffusers, part, noise = _diffusers(), None, {}
    with fetching(name):
        with contextlib.suppress(OSError):
            index = diffusers.DiffusionPipeline.load_config(name)
            part = next((each for each in PARTS if each in index), None)
        config = diffusers.UNet2DModel.load_config(name, subfolder=part)
        if part:
            noise = diffusers.DDIMScheduler.load_config(name, subfolder="scheduler")
        if request.random_weights or request.weights:
            return _model(_class_of(config).from_config(config), noise, request, None)
        safe_only = None if request.allow_pickle else True
        network, found = _class_of(config).from_pretrained(
            name,
            subfolder=part,
            use_safetensors=safe_only,
            output_loading_info=True,
            low_cpu_mem_usage=False,
        )
    if missing := found["missing_keys"]:
        raise InputError(f"{name} lacks weights such as {min(missing)}; give a whole checkpoint")
    return _model(network, noise, request, name)


def _class_of(config: dict[str, Any]) -> Any:
    name = config.get("_class_name")
    if name == "Transformer2DModel":
        # Older checkpoints of DiT and PixArt have this one class for both.
        name = TRANSFORMERS[config.get("norm_type") == "ada_norm_single"]
    if name not in (*CONVOLUTIONAL, *TRANSFORMERS):
        raise InputError(
            f"the inputs of {name} are not known, only those of "
            f"{', '.join((*CONVOLUTIONAL, *TRANSFORMERS))}; return it with a batch of its inputs "
            "from a function, and give FILE.py:FUNCTION"
        )
    return getattr(_diffusers(), name)


def _model(network: Any, noise: dict[str, Any], request: ModelRequest, name: str | None) -> Model:
    config = network.config
    inputs = [Input("sample", _sample_shape(network, request), "float32"), *_conditions(config)]
    if not request.steps:
        inputs.append(Input("timestep", (), "int64", bound=noise.get("num_train_timesteps", 1000)))
    schedule = _schedule(noise, request.steps) if request.steps else ()
    module = Denoiser(network, config.in_channels, schedule)
    model = from_inputs(
        module, inputs, dataclasses.replace(request, input_shape=None), task="tensor"
    )
    return dataclasses.replace(
        model, checkpoint=name, random_weights=request.random_weights, classifies=False
    )


def _sample_shape(network: Any, request: ModelRequest) -> tuple[int, ...]:
    channels, size = network.config.in_channels, network.config.sample_size
    if request.image_size:
        # A model of three channels works on the pixels themselves.
        size = request.image_size[0] // (1 if channels == 3 else PIXELS_PER_LATENT)
    elif request.input_shape:
        size = request.input_shape[1:]
        if len(size) != 2 or request.input_shape[0] != channels:
            raise InputError(f"give --input-shape {channels},HEIGHT,WIDTH, or --image-size")
    if not size:
        raise InputError(
            "the denoiser has no sample_size, or the image is too small; give --image-size"
        )
    return (channels, size, size) if isinstance(size, int) else (channels, *size)


def _conditions(config: Any) -> list[Input]:
    """Lists what a denoiser takes beside the sample and the timestep, going by its settings."""
    found = []
    widths = ("caption_channels", "joint_attention_dim", "encoder_hid_dim", "cross_attention_dim")
    if width := next(filter(None, map(config.get, widths)), None):
        found.append(Input("encoder_hidden_states", (PROMPT_TOKENS, width), "float32"))
    elif classes := config.get("num_class_embeds") or config.get("num_embeds_ada_norm"):
        found.append(Input("class_labels", (), "int64", bound=classes))
    if width := config.get("pooled_projection_dim"):
        found.append(Input("pooled_projections", (width,), "float32"))
    if config.get("addition_embed_type") == "text_time":
        width = config.projection_class_embeddings_input_dim
        width -= SDXL_TIME_IDS * config.addition_time_embed_dim
        found.append(Input("text_embeds", (width,), "float32"))
        found.append(Input("time_ids", (SDXL_TIME_IDS,), "float32"))
    return found


def _schedule(noise: dict[str, Any], steps: int) -> list[Step]:
    """Returns each step's coefficients under DDIM, or Euler's method for a flow-matching model.

    Without clipping, a step is linear in the sample and the prediction, so a runtime needs no
    scheduler. Stepping two unit vectors gives the two coefficients.
    """
    diffusers = _diffusers()
    if "FlowMatch" in noise.get("_class_name", ""):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(noise)
    else:
        scheduler = diffusers.DDIMScheduler.from_config(
            noise, clip_sample=False, thresholding=False
        )
    scheduler.set_timesteps(steps)
    sample, prediction = torch.eye(2)
    return [
        (time.item(), *scheduler.step(prediction, time, sample).prev_sample.tolist())
        for time in scheduler.timesteps
    ]


for short, (title, name, config, noise) in BUILT_IN.items():
    register_model(short, f"{title}, {name}")(partial(_built_in, name, config, noise))
