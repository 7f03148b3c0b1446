"""Your own model. Measure it with `photofinish run models.py:build --data FOLDER`."""

import timm
from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = timm.create_model("resnet18.a1_in1k", pretrained=True)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        return {"logits": self.backbone(image)}


def build() -> nn.Module:
    return Classifier()
