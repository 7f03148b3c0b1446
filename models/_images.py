"""What image models share: ImageNet's classes, and preprocessing from a transform."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from timm.data import ImageNetInfo

from photofinish import InputError, ModelRequest
from photofinish.interfaces import Inputs


def imagenet_classes() -> list[list[str]]:
    """Each class by its synset id, its full description and each of its names."""
    info = ImageNetInfo("imagenet-1k")
    descriptions = zip(info.label_names(), info.label_descriptions(detailed=False), strict=True)
    return [[synset, *names.split(", "), names] for synset, names in descriptions]


def stacked(
    name: str, transform: Callable[[Any], torch.Tensor]
) -> Callable[[Sequence[Any]], Inputs]:
    return lambda images: {name: torch.stack([transform(image) for image in images])}


def image_shape(request: ModelRequest, usual: Sequence[int], fixed: bool) -> tuple[int, ...]:
    shape = request.input_shape or tuple(usual)
    if len(shape) != 3 or shape[0] != usual[0] or (fixed and shape != tuple(usual)):
        takes = ",".join(map(str, usual)) if fixed else f"{usual[0]},HEIGHT,WIDTH"
        raise InputError(f"{request.name} takes --input-shape {takes}; correct it or leave it out")
    return shape
