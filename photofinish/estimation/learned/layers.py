"""Single layers of random but usual sizes, whose operators are what a GPU is measured on.

Each function draws one layer and runs it on fake tensors. None is taken from a real model.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from photofinish.estimation.memory_tracker import Tracer

MAX_ELEMENTS = 2**27
SIDES = (4, 7, 7, 8, 10, 14, 14, 16, 19, 28, 28, 32, 37, 56, 56, 64, 75, 112, 128, 224, 256)
LENGTHS = (16, 32, 49, 64, 77, 100, 128, 197, 256, 384, 512, 577, 1024, 1500, 2048, 4096)
ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    *(functional.relu, functional.gelu, functional.silu, functional.hardswish, functional.relu6),
    *(functional.hardsigmoid, functional.leaky_relu, functional.mish, functional.elu),
    *(torch.sigmoid, torch.tanh, torch.exp, torch.log, torch.rsqrt, torch.sqrt, torch.neg),
    *(torch.sin, torch.cos, torch.erf, torch.abs, torch.square, torch.zeros_like),
    lambda x: functional.gelu(x, approximate="tanh"),
    lambda x: functional.dropout(x, 0.1),
    lambda x: x**3,
    lambda x: 0.5 * x + 1,
    lambda x: x.clamp(-1, 1) / 3,
    *(lambda x, f=f: f(x.clone(), inplace=True) for f in (functional.relu, functional.silu)),
    *(lambda x, f=f: f(x.clone(), inplace=True) for f in (functional.relu6, functional.hardswish)),
)


@dataclass(frozen=True)
class Draw:
    """Draws sizes and makes fake tensors of one type. With `trains`, they need gradients."""

    rng: random.Random
    tracer: Tracer
    dtype: torch.dtype
    trains: bool

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def between(self, low: float, high: float) -> int:
        """Draws a whole number, evenly on a logarithmic scale."""
        return round(math.exp(self.rng.uniform(math.log(low), math.log(high))))

    def width(self, low: int, high: int) -> int:
        """Draws a number of channels. Most are round numbers, as in real models."""
        size = self.between(low, high)
        coarse = 2 ** max(size.bit_length() - 2, 3)
        step = self.rng.choices((coarse, 16, 8, 2, 1), (60, 15, 17, 4, 4))[0]
        return max(round(size / step), 1) * step

    def batch(self, elements: int) -> int:
        """Draws a batch size for examples of this size. Large ones are the more likely."""
        most = min(max(MAX_ELEMENTS // elements, 1), 512).bit_length() - 1
        return 2 ** round(most * self.rng.random() ** 0.4)

    def tensor(self, *shape: int, channels_last: bool = False) -> Tensor:
        made = torch.empty(shape, dtype=self.dtype, device=self.tracer.device)
        if channels_last and len(shape) == 4:
            made = torch.empty_like(made, memory_format=torch.channels_last)
        return made.requires_grad_(self.trains)

    def indices(self, count: int, bound: int) -> Tensor:
        steps = torch.arange(count, device=self.tracer.device)
        return steps * self.rng.randrange(1, 10_000) % bound

    def images(self) -> Tensor:
        """Draws a feature map. Its channels grow as its side shrinks."""
        side = self.rng.choice(SIDES)
        channels = self.width(max(512 // side, 8), min(2**15 // side, 3072))
        shape = self.batch(channels * side**2), channels, side, side
        return self.tensor(*shape, channels_last=self.chance(0.35))

    def tokens(self) -> Tensor:
        length, width = self.rng.choice((1, *LENGTHS)), self.width(64, 8192)
        return self.tensor(self.batch(length * width), length, width)

    def either(self) -> Tensor:
        return self.images() if self.chance(0.5) else self.tokens()


def linear(draw: Draw) -> Tensor:
    inputs = draw.width(64, 16384)
    outputs = draw.width(max(inputs // 8, 8), min(8 * inputs, 32768))
    if draw.chance(0.08):
        outputs = draw.rng.choice((2, 10, 1000, draw.between(20_000, 160_000)))
    length = draw.rng.choice((1, 1, 1, 784, 3136, *LENGTHS))
    rows = length * draw.batch(length * max(inputs, outputs))
    x, bias = draw.tensor(rows, inputs), draw.tensor(outputs) if draw.chance(0.6) else None
    weight = draw.tensor(inputs, outputs).T if draw.chance(0.15) else draw.tensor(outputs, inputs)
    return functional.linear(x, weight, bias)


def batched_product(draw: Draw) -> Tensor:
    length, width = draw.rng.choice(LENGTHS[:-1]), draw.rng.choice((16, 32, 40, 64, 64, 80, 128))
    queries, heads = draw.rng.choice((1, length, length, length)), draw.rng.randint(1, 32)
    count = heads * draw.batch(heads * length * max(queries, width))
    query, key, value = (draw.tensor(count, each, width) for each in (queries, length, length))
    return query @ key.mT @ value


def convolution(draw: Draw) -> Tensor:
    x = draw.images()
    channels, kernel = x.shape[1], draw.rng.choices((1, 3, 5, 7, 2), (48, 44, 3, 2, 3))[0]
    outputs = draw.width(max(channels // 6, 8), min(6 * channels, 3072))
    outputs = channels if draw.chance(0.25) else outputs
    return _convolved(draw, x, outputs, kernel, draw.rng.choices((1, 2), (4, 1))[0])


def depthwise_convolution(draw: Draw) -> Tensor:
    x, kernel = draw.images(), draw.rng.choices((3, 5, 7, 9, 13), (48, 25, 22, 3, 2))[0]
    return _convolved(draw, x, x.shape[1], kernel, draw.rng.choices((1, 2), (3, 1))[0], x.shape[1])


def grouped_convolution(draw: Draw) -> Tensor:
    side, size = draw.rng.choice(SIDES[:-3]), draw.rng.choice((4, 8, 16, 24, 32, 48, 64, 128))
    groups = draw.between(2, min(64, 2**14 // side // size + 2))
    shape = draw.batch(groups * size * side**2), groups * size, side, side
    x = draw.tensor(*shape, channels_last=draw.chance(0.35))
    kernel, stride = draw.rng.choice((1, 3, 3, 3, 3)), draw.rng.choice((1, 1, 1, 2))
    return _convolved(draw, x, groups * size, kernel, stride, groups)


def stem(draw: Draw) -> Tensor:
    side = draw.rng.choice((32, 64, 160, 224, 224, 256, 299, 384, 512))
    kernel, stride = draw.rng.choice(((3, 1), (3, 2), (3, 2), (7, 2), (4, 4), (16, 16), (14, 14)))
    outputs = draw.width(16, 96) * max(stride // 2, 1)
    shape = (
        draw.batch(outputs * (side // stride) ** 2),
        draw.rng.choice((1, 3, 3, 3, 4)),
        side,
        side,
    )
    x = draw.tensor(*shape, channels_last=draw.chance(0.35)).detach()
    return _convolved(draw, x, outputs, kernel, stride)


def pointwise_gate(draw: Draw) -> Tensor:
    """Convolves a map of one pixel, as a squeeze-and-excitation block does."""
    x = draw.tensor(draw.batch(1), draw.width(8, 2048), 1, 1)
    return _convolved(draw, x, draw.width(8, 2048), 1, 1)


def other_convolution(draw: Draw) -> Tensor:
    """Draws a convolution that is transposed, dilated, or over one or three dimensions."""
    kind = draw.rng.choice(("transposed", "dilated", "1d", "1d", "3d"))
    if kind in ("transposed", "dilated"):
        x = draw.images()
        channels, kernel = x.shape[1], draw.rng.choice((2, 3, 4))
        if kind == "dilated":
            return functional.conv2d(x, draw.tensor(channels, channels, 3, 3), None, 1, 2, 2)
        weight = draw.tensor(channels, channels // 2, kernel, kernel)
        return functional.conv_transpose2d(x, weight, draw.tensor(channels // 2), 2)
    sides = [draw.between(64, 32_000)] if kind == "1d" else [draw.between(4, 48)] * 3
    channels = draw.width(16, 1024 if kind == "1d" else 256)
    x = draw.tensor(draw.batch(channels * math.prod(sides)), channels, *sides)
    kernel = draw.rng.choice((1, 3, 3, 5, 15) if kind == "1d" else (1, 3, 3))
    groups = channels if draw.chance(0.2) else 1
    return _convolved(draw, x, channels, kernel, draw.rng.choice((1, 1, 2)), groups)


def _convolved(
    draw: Draw, x: Tensor, outputs: int, kernel: int, stride: int, groups: int = 1
) -> Tensor:
    dims, padding = x.dim() - 2, 0 if kernel == stride else kernel // 2
    shape = outputs, x.shape[1] // groups, *[kernel] * dims
    weight = draw.tensor(*shape, channels_last=not x.is_contiguous() and draw.chance(0.7))
    bias = draw.tensor(outputs) if draw.chance(0.3) else None
    convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[dims - 1]
    return convolve(x, weight, bias, stride, padding, 1, groups)


def attention(draw: Draw) -> Tensor:
    length, heads = draw.rng.choice(LENGTHS), draw.rng.choice((3, 4, 6, 8, 12, 12, 16, 24, 32))
    width = draw.rng.choice((32, 32, 40, 48, 64, 64, 64, 64, 72, 80, 96, 128, 128, 160))
    queries = draw.rng.choices((length, 1, draw.rng.choice(LENGTHS)), (80, 10, 10))[0]
    kind = draw.rng.choices(("plain", "causal", "mask"), (45, 30, 25))[0]
    is_causal = kind == "causal" and queries == length
    shares_heads = is_causal and heads % 4 == 0 and draw.dtype.itemsize == 2 and draw.chance(0.4)
    batch = draw.batch(4 * heads * max(length, queries) * width)
    query = draw.tensor(batch, queries, heads, width).transpose(1, 2)
    key, value = (
        draw.tensor(batch, length, heads // 4 if shares_heads else heads, width).transpose(1, 2)
        for _ in range(2)
    )
    mask = draw.tensor(batch, 1, queries, length).detach() if kind == "mask" else None
    dropout = 0.1 if draw.trains and draw.chance(0.3) else 0.0
    return functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, enable_gqa=shares_heads
    )


def channel_norm(draw: Draw) -> Tensor:
    x = draw.images()
    channels = x.shape[1]
    if draw.chance(0.25):
        groups = math.gcd(channels, draw.rng.choice((1, 8, 32, 32, channels)))
        return functional.group_norm(x, groups, draw.tensor(channels), draw.tensor(channels))
    # Under autocast, a batch norm's weights and statistics stay in FP32.
    dtype = torch.float32 if draw.chance(0.6) else x.dtype
    mean, variance, weight, bias = (x.new_empty(channels, dtype=dtype) for _ in range(4))
    weight, bias = weight.requires_grad_(draw.trains), bias.requires_grad_(draw.trains)
    return functional.batch_norm(x, mean, variance, weight, bias, training=draw.trains)


def token_norm(draw: Draw) -> Tensor:
    width, length = draw.width(32, 8192), draw.rng.choice((1, 784, 3136, *LENGTHS))
    x, weight = draw.tensor(draw.batch(length * width), length, width), draw.tensor(width)
    if draw.chance(0.15):
        return functional.rms_norm(x, [width], weight)
    if draw.chance(0.2):
        x = draw.tensor(*x.mT.shape).mT
    return functional.layer_norm(x, [width], weight, draw.tensor(width))


def softmax(draw: Draw) -> Tensor:
    if draw.chance(0.6):
        length = draw.rng.choice(LENGTHS)
        return draw.tensor(12 * draw.batch(12 * length**2), length, length).softmax(-1)
    classes, length = draw.between(100, 160_000), draw.rng.choice((1, 128, 512))
    rows = length * draw.batch(length * classes // 2)
    return functional.cross_entropy(draw.tensor(rows, classes), draw.indices(rows, classes))


def pooling(draw: Draw) -> Tensor:
    x, (kernel, stride) = draw.images(), draw.rng.choice(((2, 2), (3, 2), (3, 1)))
    return draw.rng.choice(
        (
            lambda: functional.max_pool2d(x, kernel, stride, (kernel - 1) // 2),
            lambda: functional.avg_pool2d(x, kernel, stride, (kernel - 1) // 2),
            lambda: functional.adaptive_avg_pool2d(x, draw.rng.choice((1, 1, 3, 7))),
            lambda: functional.interpolate(
                x, scale_factor=2, mode=draw.rng.choice(("nearest", "bilinear"))
            ),
        )
    )()


def reduction(draw: Draw) -> Tensor:
    x = draw.either()
    dims = draw.rng.choice(((2, 3), (2, 3), (1,), (0, 2, 3)) if x.dim() == 4 else ((2,), (0, 1)))
    kinds = torch.sum, torch.mean, torch.amax, torch.var, torch.linalg.vector_norm
    return draw.rng.choices(kinds, (4, 4, 1, 1, 1))[0](x, dim=dims, keepdim=True)


def activation(draw: Draw) -> Tensor:
    x = draw.either()
    return draw.rng.choice(ACTIVATIONS)(x.chunk(2, -1)[0] if draw.chance(0.1) else x)


def arithmetic(draw: Draw) -> Tensor:
    """Combines two tensors, of which the second may be broadcast, permuted or in FP32."""
    x = draw.either()
    kind = draw.rng.choices(("like", "broadcast", "permuted"), (45, 40, 15))[0]
    if kind == "broadcast":
        other = draw.tensor(*(size if draw.chance(0.5) else 1 for size in x.shape))
    elif kind == "permuted":
        other = draw.tensor(*x.movedim(1, -1).shape).movedim(-1, 1)
    else:
        other = torch.empty_like(x).requires_grad_(draw.trains)
    other = other.float() if draw.chance(0.25) else other
    combine: dict[Callable[[Tensor, Tensor], Tensor], int] = {
        torch.add: 8,
        torch.mul: 8,
        torch.sub: 1,
        torch.div: 1,
        lambda a, b: a.clone().add_(b): 2,
        lambda a, b: torch.addcmul(b, a, b): 1,
        lambda a, b: torch.where(b > 0, a, b): 1,
        lambda a, b: a.masked_fill(b > 0, 0): 1,
    }
    return draw.rng.choices(list(combine), list(combine.values()))[0](x, other)


def copy(draw: Draw) -> Tensor:
    x = draw.either()
    other_type = torch.bfloat16 if x.dtype == torch.float32 else torch.float32
    halves = x.unflatten(-1, (math.gcd(x.shape[-1], 8), -1))
    return draw.rng.choice(
        (
            lambda: x.to(other_type),
            lambda: x.to(other_type),
            lambda: x.movedim(1, -1).to(other_type, memory_format=torch.contiguous_format),
            lambda: x.movedim(1, -1).contiguous(),
            lambda: x.movedim(-1, 1).contiguous(),
            lambda: halves.transpose(-2, -3).contiguous(),
            lambda: x[..., : x.shape[-1] // 2].contiguous(),
            lambda: x[:, :1].expand_as(x).contiguous(),
            lambda: x[:, 0] * 2,
            lambda: torch.cat([x] * draw.between(2, 6), 1),
            lambda: torch.cat(x.chunk(2, -1)[::-1], -1),
            lambda: torch.stack([x, x, x], draw.rng.choice((0, 2))),
            lambda: functional.pad(x, (1, 1, 1, 1)),
            lambda: x.roll((3, 3), (1, 2)),
        )
    )()


def lookup(draw: Draw) -> Tensor:
    table = draw.tensor(draw.between(100, 130_000), draw.width(16, 4096))
    indices = draw.indices(draw.between(8, 16384), len(table))
    return functional.embedding(indices, table) if draw.chance(0.7) else table[indices]


def optimizer(draw: Draw) -> Tensor:
    """Takes an optimizer's step over matrices and vectors, of which some are much larger."""
    width, count = draw.width(32, 2048), draw.between(2, 60)
    shapes = [[width * draw.rng.choice((1, 1, 4)), width] for _ in range(count)]
    shapes += [[width]] * count * draw.rng.randint(0, 3)
    weights = [nn.Parameter(draw.tensor(*shape)) for shape in shapes]
    gradients = list(map(torch.empty_like, weights))
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    kind = draw.rng.choice((torch.optim.AdamW, torch.optim.AdamW, torch.optim.SGD))
    settings: dict[str, Any] = {"momentum": 0.9} if kind is torch.optim.SGD else {}
    kind(weights, fused=draw.chance(0.3) or None, **settings).step()
    if draw.dtype == torch.float32:
        scale = weights[0].new_ones(())
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, scale.clone(), scale)
    return weights[0].detach()


# Each layer's share of the draws.
LAYERS: dict[Callable[[Draw], Tensor], float] = {
    linear: 12,
    batched_product: 1.5,
    convolution: 19,
    depthwise_convolution: 11,
    grouped_convolution: 3,
    stem: 2.5,
    pointwise_gate: 1,
    other_convolution: 2.5,
    attention: 5.5,
    channel_norm: 7,
    token_norm: 3,
    softmax: 1.5,
    pooling: 3,
    reduction: 3,
    activation: 9,
    arithmetic: 5,
    copy: 6,
    lookup: 0.7,
    optimizer: 0.8,
}
