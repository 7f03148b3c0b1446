"""Builds torchvision's detectors, which take a list of images and give a list of dictionaries."""

from typing import Any

import torch
from torch import nn
from torchvision import models

from photofinish import InputError, Model, ModelRequest
from photofinish.datasets.preprocessing import Images
from photofinish.interfaces import Head
from photofinish.loading.hub import fetching
from photofinish.loading.signatures import Counted
from photofinish.loading.weights import load_weights, read_weights

from ._images import detector_edges

KEYS = ("boxes", "labels", "scores")
# Training and estimates, which take one shape, get images of this one.
FIXED_SHAPE = (3, 320, 320)


class Unbatched(nn.Module):
    """A detector that takes a padded batch, with a mask that marks each image's own pixels."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, pixel_values: torch.Tensor, pixel_mask: Any = None) -> list[dict[str, Any]]:
        images = list(pixel_values)
        if pixel_mask is not None:
            pairs = zip(images, pixel_mask, strict=True)
            images = [image[:, : mask[:, 0].sum(), : mask[0].sum()] for image, mask in pairs]
        return [{key: found[key] for key in KEYS} for found in self.detector(images)]


def detector(name: str, request: ModelRequest) -> Model:
    if request.input_shape and not request.image_size:
        raise InputError(f"{request.name} resizes images by itself; give --image-size instead")
    weights = models.get_model_weights(name).DEFAULT
    labels = list(weights.meta["categories"])
    own = not (request.random_weights or request.weights)
    options: dict[str, Any] = {"weights": weights if own else None, "weights_backbone": None}
    given = read_weights(request.weights, request.allow_pickle) if request.weights else {}
    heads = [each for key, each in given.items() if key.endswith("box_predictor.cls_score.weight")]
    if heads and len(heads[0]) != len(labels):
        labels = [f"LABEL_{index}" for index in range(len(heads[0]))]
        options["num_classes"] = len(labels)
    with fetching(f"torchvision's {name}"):
        module = models.get_model(name, **options)
    if request.weights:
        load_weights(module, request.weights, request.allow_pickle)
    if edges := detector_edges(request):
        if module.transform.fixed_size:
            raise InputError(f"{request.name} takes one size only; leave out --image-size")
        module.transform.min_size, module.transform.max_size = edges[:1], edges[1]
    return Model(
        module=Counted(Unbatched(module)),
        task="image",
        preprocess=Images(name="pixel_values", shape=FIXED_SHAPE, mean=(0.0,), std=(1.0,)),
        checkpoint=request.weights or (f"torchvision {weights}" if own else None),
        random_weights=request.random_weights,
        classifies=False,
        head=Head(architecture="TorchvisionForObjectDetection", labels=labels),
    )
