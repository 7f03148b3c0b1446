"""Three small untrained nets on 224×224 images, one for each basic kind of layer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from photofinish import Model, ModelRequest, register_model
from photofinish.datasets.preprocessing import Images

from ._images import image_shape

SHAPE = (3, 224, 224)
CLASSES = 1000


def fully_connected() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(3 * 224 * 224, 128),
        nn.ReLU(),
        nn.Linear(128, 256),
        nn.ReLU(),
        nn.Linear(256, CLASSES),
    )


def convolutional() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32), (32, 64), (64, 128)):
        conv = nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, CLASSES))


class RowReader(nn.Module):
    """Reads an image from top to bottom, a row of pixels per step."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(3 * 224, 128, batch_first=True)
        self.head = nn.Linear(128, CLASSES)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        states, _ = self.lstm(input.transpose(1, 2).flatten(2))
        return self.head(states.mean(dim=1))


def untrained(make: Callable[[], nn.Module], request: ModelRequest) -> Model:
    images = Images(name="input", shape=image_shape(request, SHAPE, fixed=True))
    return Model(module=make(), task="image", preprocess=images, random_weights=True)


register_model("fcn", "three linear layers, untrained")(partial(untrained, fully_connected))
register_model("cnn", "four convolutions, untrained")(partial(untrained, convolutional))
register_model("lstm", "an LSTM over rows, untrained", aliases=["rnn"])(
    partial(untrained, RowReader)
)
