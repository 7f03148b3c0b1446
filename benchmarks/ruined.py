"""A backend that runs the real model with damaged weights, which no check may call sound."""

from pathlib import Path

import torch
from photofinish.backends import eager

from photofinish import Backend, Loaded, Target, Variant, register_backend

DAMAGED_LAYERS, FLIPPED_SHARE = 8, 1 / 3


def load(artifact: Path, target: Target) -> Loaded:
    module = torch.load(artifact / "module.pt", weights_only=False)
    layers = [each for each in module.modules() if isinstance(each, torch.nn.Linear)]
    generator = torch.Generator().manual_seed(0)
    for layer in layers[-DAMAGED_LAYERS:]:
        layer.weight[torch.rand(layer.weight.shape, generator=generator) < FLIPPED_SHARE] *= -1
    return Loaded(function=lambda inputs: module(*inputs.values()), ran={})


# INT8 has the widest limit on the output error.
RUINED = Variant(name="ruined-int8", precision="int8", devices=("cpu",), shapes="free")
register_backend(Backend(variants=[RUINED], build=eager.build, load=load, runs_python=True))
