"""A small CNN on scikit-learn's 8×8 digits: a real F1 with no download."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from photofinish import Examples, Model, ModelRequest, cache, register_model
from photofinish.interfaces import Inputs

HELD_OUT = 500
CALIBRATION = 128
EPOCHS = 12
BATCH_SIZE = 64


@register_model("digits", "a small CNN, trained here in seconds on scikit-learn's digits")
def digits(request: ModelRequest) -> Model:
    data = load_digits()
    train_images, test_images, train_labels, test_labels = train_test_split(
        data.images, data.target, test_size=HELD_OUT, stratify=data.target, random_state=0
    )
    module = _network()

    def train(folder: Path) -> None:
        _train(module, _preprocess(train_images)["input"], torch.from_numpy(train_labels))
        save_file(module.state_dict(), folder / "weights.safetensors")

    if not request.random_weights:
        key = (cache.digest_files([Path(__file__)]), torch.__version__)
        trained = cache.entry("digits", key, train).folder / "weights.safetensors"
        module = _network()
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


def _network() -> nn.Module:
    def block(before: int, after: int) -> list[nn.Module]:
        conv = nn.Conv2d(before, after, 3, padding=1, bias=False)
        return [conv, nn.BatchNorm2d(after), nn.ReLU()]

    features = [*block(1, 16), *block(16, 32), nn.MaxPool2d(2), *block(32, 64), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(256, 10))


def _preprocess(images: Sequence[np.ndarray]) -> Inputs:
    return {"input": torch.tensor(np.stack(images) / 16, dtype=torch.float32).unsqueeze(1)}


@torch.enable_grad()
def _train(module: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    order = torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(module.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images), generator=order).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
