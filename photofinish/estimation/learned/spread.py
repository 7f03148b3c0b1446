"""Traces a seeded spread of layers, forward and backward, and lists their operators."""

import random

import torch
from torch import nn

from photofinish.estimation import fake_gpu, gpus, roofline
from photofinish.estimation.fake_model import FakeModel
from photofinish.estimation.learned.layers import LAYERS, Draw
from photofinish.estimation.trace import Case, Hardware, Operator
from photofinish.scenarios.training.recipes import Recipe

TYPES = {torch.float32: 0.4, torch.bfloat16: 0.33, torch.float16: 0.27}
# A larger operator would take long to time, and only repeat the ratio of a smaller one.
MAX_H100_MS, MAX_TRAFFIC_BYTES = 4.0, 2**31


def operators_of(seeds: range, hardware: Hardware) -> list[Operator]:
    """Draws one layer for each seed."""
    fake_gpu.hide_gpus()
    case = Case(recipe=Recipe(), batch_size=1, hardware=hardware, timed=True)
    with FakeModel(nn.Module(), case) as fake:
        tracer = fake.tracer
        for rng in map(random.Random, seeds):
            (layer,) = rng.choices(list(LAYERS), list(LAYERS.values()))
            (dtype,) = rng.choices(list(TYPES), list(TYPES.values()))
            # These are PyTorch's defaults in most draws: TF32 for convolutions, but not products.
            torch.backends.cuda.matmul.allow_tf32 = rng.random() < 0.35
            torch.backends.cudnn.allow_tf32 = rng.random() < 0.95
            with tracer.phase("forward"):
                output = layer(Draw(rng, tracer, dtype, trains=rng.random() < 0.8))
            if output.requires_grad:
                gradient = torch.empty_like(output)
                with tracer.phase("backward"):
                    output.backward(gradient)
    return [each for each in tracer.operators if _is_small_enough(each)]


def _is_small_enough(operator: Operator) -> bool:
    quick = roofline.kernel_ms(operator, gpus.DATA_SHEETS["h100"]) < MAX_H100_MS
    return quick and operator.traffic_bytes < MAX_TRAFFIC_BYTES
