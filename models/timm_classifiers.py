"""Models from timm, each with the preprocessing that it was evaluated with."""

import importlib
import re
from functools import partial
from typing import Any

import torch

from photofinish import InputError, Model, ModelRequest, register_model
from photofinish.datasets.labels import imagenet_classes
from photofinish.loading.adapters import timm_images
from photofinish.loading.hub import fetching
from photofinish.loading.weights import head_width

from ._images import image_shape

BUILT_IN = (
    ("resnet18", "ResNet18", "resnet18.a1_in1k", ("resnet",)),
    ("resnet50", "ResNet50", "resnet50.a1_in1k", ()),
    ("mobilenet", "MobileNetV3-Large", "mobilenetv3_large_100.ra_in1k", ()),
    ("swin", "Swin-T", "swin_tiny_patch4_window7_224.ms_in1k", ()),
)


def preload(name: str) -> None:
    importlib.import_module("timm")


def classifier(name: str, request: ModelRequest) -> Model:
    import timm

    own = not (request.random_weights or request.weights)
    width = head_width(request.weights, request.allow_pickle)
    with fetching(f"timm/{name}"):
        module = timm.create_model(name, pretrained=own, num_classes=width)
    known, config = module.pretrained_cfg, timm.data.resolve_model_data_config(module)
    shape = image_shape(request, config["input_size"], known.get("fixed_input_size", False))
    preprocess: Any = timm_images("x", module, shape)
    if config["crop_mode"] not in ("center", "squash"):
        transform = timm.data.create_transform(**config | {"input_size": shape})
        preprocess = partial(_stacked, transform)
    names = [[each] for each in known.get("label_names") or () if not width]
    return Model(
        module=module,
        task="image",
        preprocess=preprocess,
        classes=names or (imagenet_classes() if module.num_classes == 1000 else ()),
        checkpoint=(known.get("hf_hub_id") or f"timm/{name}") if own else None,
        random_weights=request.random_weights,
        classifies=module.num_classes > 0,
    )


@register_model("timm:NAME", "any model of timm", matches=re.compile("(?i)timm[:/].+").fullmatch)
def by_name(request: ModelRequest) -> Model:
    import timm

    name = request.name[len("timm:") :]
    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}; timm.list_models() has the names")
    return classifier(name, request)


def _stacked(transform: Any, images: Any) -> dict[str, torch.Tensor]:
    return {"x": torch.stack([transform(image) for image in images])}


for short, title, name, aliases in BUILT_IN:
    about = f"{title} for ImageNet, timm/{name}"
    register_model(short, about, aliases=aliases)(partial(classifier, name))
