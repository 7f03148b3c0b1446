"""ImageNet classifiers from timm, each with the preprocessing that it was evaluated with."""

from functools import partial

import timm

from photofinish import Model, ModelRequest, register_model

from ._hub import fetching
from ._images import image_shape, imagenet_classes, stacked

BUILT_IN = (
    ("resnet18", "ResNet18", "resnet18.a1_in1k", ("resnet",)),
    ("resnet50", "ResNet50", "resnet50.a1_in1k", ()),
    ("mobilenet", "MobileNetV3-Large", "mobilenetv3_large_100.ra_in1k", ()),
    ("swin", "Swin-T", "swin_tiny_patch4_window7_224.ms_in1k", ()),
)


def classifier(name: str, request: ModelRequest) -> Model:
    checkpoint = f"timm/{name}"
    with fetching(checkpoint):
        module = timm.create_model(name, pretrained=not request.random_weights)
    config = timm.data.resolve_model_data_config(module)
    fixed = module.pretrained_cfg.get("fixed_input_size", False)
    config["input_size"] = image_shape(request, config["input_size"], fixed)
    return Model(
        module=module,
        task="image",
        preprocess=stacked("x", timm.data.create_transform(**config)),
        classes=imagenet_classes(),
        checkpoint=None if request.random_weights else checkpoint,
        random_weights=request.random_weights,
    )


for short, title, name, aliases in BUILT_IN:
    about = f"{title} for ImageNet, timm/{name}"
    register_model(short, about, aliases=aliases)(partial(classifier, name))
