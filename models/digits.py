"""A small CNN and a small transformer on scikit-learn's 8×8 digits: a real F1 with no download."""

import importlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from photofinish import Examples, Model, ModelRequest, register_model
from photofinish.interfaces import Inputs
from photofinish.loading import libraries
from photofinish.storage import cache
from photofinish.system.packages import versions

HELD_OUT = 500
CALIBRATION = 128
BATCH_SIZE = 64


def preload(name: str) -> None:
    if name == "digits-vit":
        libraries.import_transformers()
        importlib.import_module("transformers.models.vit.modeling_vit")


@register_model("digits", "a small CNN, trained here in seconds on scikit-learn's digits")
def digits(request: ModelRequest) -> Model:
    return _trained(request, _cnn, epochs=12)


@register_model("digits-vit", "a small vision transformer, trained here on the same digits")
def digits_vit(request: ModelRequest) -> Model:
    return _trained(request, _Transformer, epochs=20)


def _trained(request: ModelRequest, network: Callable[[], nn.Module], epochs: int) -> Model:
    # Only the worker that prepares the model needs scikit-learn.
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    data = load_digits()
    train_images, test_images, train_labels, test_labels = train_test_split(
        data.images, data.target, test_size=HELD_OUT, stratify=data.target, random_state=0
    )
    module = network()

    def train(folder: Path) -> None:
        # Steps this small gain nothing from threads, and are very slow if the threads share cores.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        _train(module, _preprocess(train_images)["input"], torch.from_numpy(train_labels), epochs)
        torch.set_num_threads(threads)
        save_file(module.state_dict(), folder / "weights.safetensors")

    if not request.random_weights:
        key = (cache.digest_files([Path(__file__)]), network.__name__, versions())
        trained = cache.entry("digits", key, train).folder / "weights.safetensors"
        module = network()
        module.load_state_dict(load_file(trained))
    return Model(
        module=module,
        task="tensor",
        preprocess=_preprocess,
        classes=[[str(digit)] for digit in range(10)],
        random_weights=request.random_weights,
        examples=Examples(
            name="held-out digits",
            items=list(test_images),
            labels=None if request.random_weights else test_labels.tolist(),
        ),
        calibration=Examples(
            name=f"{CALIBRATION} training digits", items=list(train_images[:CALIBRATION])
        ),
    )


def _cnn() -> nn.Module:
    def block(before: int, after: int) -> list[nn.Module]:
        conv = nn.Conv2d(before, after, 3, padding=1, bias=False)
        return [conv, nn.BatchNorm2d(after), nn.ReLU()]

    features = [*block(1, 16), *block(16, 32), nn.MaxPool2d(2), *block(32, 64), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(256, 10))


class _Transformer(nn.Module):
    """Two layers of attention over four patches."""

    def __init__(self) -> None:
        from transformers import ViTConfig, ViTModel

        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
        config = ViTConfig(image_size=8, patch_size=4, num_channels=1, num_hidden_layers=2, **sizes)
        config.initializer_range = 0.1
        self.encoder = ViTModel(config, add_pooling_layer=False)
        self.head = nn.Linear(64, 10)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(input).last_hidden_state[:, 0])


def _preprocess(images: Sequence[np.ndarray]) -> Inputs:
    return {"input": torch.tensor(np.stack(images) / 16, dtype=torch.float32).unsqueeze(1)}


@torch.enable_grad()
def _train(module: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> None:
    order = torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(module.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(images), generator=order).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
