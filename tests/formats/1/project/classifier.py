"""A user's model. The stored results hash this file, so it must not change."""

from pathlib import Path

import numpy as np
import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(2, 8, 3), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.conv(x).relu().mean(2))


def build():
    model = Classifier()
    weights = np.load(Path(__file__).with_name("weights.npz"))
    model.load_state_dict({name: torch.from_numpy(each) for name, each in weights.items()})
    return model
