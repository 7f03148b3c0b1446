"""`torchvision:NAME`: a classifier, segmenter or detector, with its default weights."""

import importlib
import inspect
import math
import re
from collections.abc import Mapping

from torch import Tensor

from photofinish import InputError, Model, ModelRequest, register_model
from photofinish.datasets.labels import imagenet_classes
from photofinish.datasets.preprocessing import Images
from photofinish.loading.hub import fetching
from photofinish.loading.weights import head_width, read_weights

from ._images import image_shape


def preload(name: str) -> None:
    importlib.import_module("torchvision")


@register_model(
    "torchvision:NAME",
    "a torchvision classifier, segmentation model or detector",
    matches=re.compile("(?i)torchvision:.+").fullmatch,
)
def from_torchvision(request: ModelRequest) -> Model:
    from torchvision import models

    name = request.name.partition(":")[2].lower()
    if name in models.list_models(models.detection):
        from ._torchvision_detectors import detector

        return detector(name, request)
    segments = name in models.list_models(models.segmentation)
    if not segments and name not in models.list_models(models):
        raise InputError(
            f"torchvision has no classifier, segmentation model or detector {name!r}; "
            "torchvision.models.list_models() has the names"
        )
    weights = models.get_model_weights(name).DEFAULT
    own = not (request.random_weights or request.weights)
    options: dict[str, object] = {"weights_backbone": None} if segments else {}
    if width := head_width(request.weights, request.allow_pickle):
        options["num_classes"] = width
    given = read_weights(request.weights, request.allow_pickle) if request.weights else {}
    keys = " ".join(given)
    if segments and keys:
        options["aux_loss"] = "aux_classifier" in keys
    if name in ("googlenet", "inception_v3") and not own:
        # The published weights use these settings, and so does any model that was tuned from them.
        options |= {
            "transform_input": True,
            "aux_logits": "aux" in keys.lower(),
            "init_weights": False,
        }
    usual = weights.transforms()
    side = usual_side = (usual.resize_size if segments else usual.crop_size)[0]
    if name.startswith("vit_") and not own:
        # A ViT takes one size only, and without its weights torchvision builds it for 224 pixels.
        side = options["image_size"] = _vit_side(given) or usual_side
    with fetching(f"torchvision's {name}"):
        module = models.get_model(name, weights=weights if own else None, **options)
    images = Images(
        name=next(iter(inspect.signature(module.forward).parameters)),
        shape=image_shape(request, (3, side, side), fixed=hasattr(module, "image_size")),
        # Add half a pixel, so that rounding down gives the side that torchvision resizes to.
        crop_share=usual_side / (usual.resize_size[0] + 0.5),
        interpolation=usual.interpolation.value,
        mean=tuple(usual.mean),
        std=tuple(usual.std),
    )
    return Model(
        module=module,
        task="image",
        preprocess=images,
        classes=imagenet_classes() if not segments and width in (None, 1000) else (),
        checkpoint=f"torchvision {weights}" if own else None,
        random_weights=request.random_weights,
        classifies=not segments,
    )


def _vit_side(weights: Mapping[str, Tensor]) -> int | None:
    """Return the side, in pixels, of the images that a ViT's weights were trained on."""
    positions = [each for key, each in weights.items() if key.endswith("encoder.pos_embedding")]
    patches = [each for key, each in weights.items() if key.endswith("conv_proj.weight")]
    if not (positions and patches):
        return None
    return math.isqrt(positions[0].shape[-2] - 1) * patches[0].shape[-1]
