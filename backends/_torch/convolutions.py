"""An Inductor pass that gives a GPU faster forms of any model's convolutions.

Exports that compile on their first request hold this file's source, so it imports only torch.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import lowering, pattern_matcher
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import Arg, CallFunction, Ignored, Match
from torch.nn import functional

aten = torch.ops.aten
Pair = Sequence[int]
# Tensor cores take channels in multiples of this, and cuDNN indexes in 32 bits.
CHANNEL_MULTIPLE, MAX_VALUES = 8, 2**31 - 1
MAX_STEM_CHANNELS = 4
# Up to this many values, a layer's time goes to starting its kernels, so one plain kernel that
# also holds the bias and the activation beats cuDNN. Larger windows take too long to compile.
MAX_SMALL_VALUES, MAX_DEPTHWISE_TAPS = 2**21, 9


class Convolution(NamedTuple):
    """The arguments of a matched convolution. The first three are nodes of the graph."""

    x: Any
    weight: Any
    bias: Any
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    @property
    def sizes(self) -> tuple[Pair, Pair, Pair, int]:
        return self.stride, self.padding, self.dilation, self.groups


class FasterConvolutions(CustomGraphPass):
    """Rewrites convolutions, and then fuses them with what follows. `counts` says how many."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))

    def __call__(self, graph: torch.fx.Graph) -> None:
        register_cudnn_operators()

        def conv() -> CallFunction:
            tensors_and_sizes = [Arg() for _ in range(6)]
            return CallFunction(
                aten.convolution.default, *tensors_and_sizes, False, Ignored(), Arg()
            )

        def relu_of_sum(first: Any, second: Any) -> CallFunction:
            return CallFunction(aten.relu.default, CallFunction(aten.add.Tensor, first, second))

        steps: list[tuple[CallFunction, Callable[..., str | None]]] = [
            (conv(), lambda match, *own: rewrite_stem(match, Convolution(*own))),
            (conv(), lambda match, *own: rewrite_small(match, Convolution(*own))),
            (relu_of_sum(conv(), conv()), fuse_with_shortcut),
            (
                relu_of_sum(conv(), Arg()),
                lambda match, *own: fuse(match, Convolution(*own[:-1]), own[-1]),
            ),
            (
                relu_of_sum(Arg(), conv()),
                lambda match, residual, *own: fuse(match, Convolution(*own), residual),
            ),
            (
                CallFunction(aten.relu.default, conv()),
                lambda match, *own: fuse(match, Convolution(*own)),
            ),
            (conv(), lambda match, *own: rewrite_pointwise(match, Convolution(*own))),
        ]
        for pattern, rewrite in steps:
            matcher: Any = pattern_matcher.PatternMatcherPass()
            handler = functools.partial(self._count, rewrite)
            pattern_matcher.register_graph_pattern(pattern, pass_dict=matcher)(handler)
            matcher.apply(graph)

    def _count(self, rewrite: Callable[..., str | None], match: Match, *arguments: Any) -> None:
        output = match.output_node().meta["val"]
        # The new forms give channels-last tensors, which a `view` of another layout would not take.
        suits = (
            all(isinstance(size, int) for size in output.shape)
            and output.is_contiguous(memory_format=torch.channels_last)
            and not any(node.kwargs for node in match.nodes)
        )
        if suits and (kind := rewrite(match, *arguments)):
            self.counts[kind] += 1


def rewrite_stem(match: Match, conv: Convolution) -> str | None:
    x, weight, bias, stride, padding, dilation, groups = conv
    is_plain = (list(stride), list(dilation), len(padding), groups) == ([2, 2], [1, 1], 2, 1)
    if not is_plain or x.meta["val"].shape[1] > MAX_STEM_CHANNELS:
        return None
    match.replace_by_example(lambda x, w, b: unshuffled_stem(x, w, b, padding), [x, weight, bias])
    return "stem"


def unshuffled_stem(x: Tensor, weight: Tensor, bias: Tensor, padding: Pair) -> Tensor:
    """Turn stride 2 into stride 1 over blocks of 2×2 pixels, whose channels fill a tensor core."""
    window_edges, image_edges = [], []
    for axis in (1, 0):
        size, window = x.shape[2 + axis], weight.shape[2 + axis]
        steps = (size + 2 * padding[axis] - window) // 2
        window_edges += [0, window % 2]
        image_edges += [padding[axis], 2 * steps + window + window % 2 - size - padding[axis]]

    def in_blocks(tensor: Tensor, edges: list[int]) -> Tensor:
        spare = MAX_STEM_CHANNELS - tensor.shape[1]
        pixels = functional.pad(tensor.permute(0, 2, 3, 1), [0, spare, *edges])
        blocks = pixels.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3)
        return blocks.contiguous().flatten(3).permute(0, 3, 1, 2)

    return functional.conv2d(in_blocks(x, image_edges), in_blocks(weight, window_edges), bias)


def rewrite_small(match: Match, conv: Convolution) -> str | None:
    """Write a small depthwise or squeeze-and-excite layer as a sum, which Inductor can fuse."""
    x, weight, bias, stride, padding, dilation, groups = conv
    image, kernel = x.meta["val"], weight.meta["val"]
    (outputs, _, *window), tensors = kernel.shape, [x, weight, bias]
    if bias is None or list(dilation) != [1, 1] or len(padding) != 2:
        return None
    if groups == image.shape[1] == outputs > 1 and window[0] * window[1] <= MAX_DEPTHWISE_TAPS:
        if image.numel() > MAX_SMALL_VALUES:
            return None
        match.replace_by_example(lambda x, w, b: depthwise_sum(x, w, b, stride, padding), tensors)
        return "depthwise"
    is_squeezed = groups == 1 and list(image.shape[2:]) == window == [1, 1] and not any(padding)
    if not is_squeezed or image.numel() * outputs > MAX_SMALL_VALUES:
        return None
    match.replace_by_example(squeezed_sum, tensors)
    return "squeezed"


def depthwise_sum(x: Tensor, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair) -> Tensor:
    """Add up shifted copies of the image, one for each weight of the window."""
    pixels = functional.pad(x.permute(0, 2, 3, 1), [0, 0, *[padding[1]] * 2, *[padding[0]] * 2])
    taps, total = weight[:, 0].permute(1, 2, 0).float().contiguous(), bias.float()
    rows, columns = (pixels.shape[1 + axis] - taps.shape[axis] + 1 for axis in (0, 1))
    for top in range(taps.shape[0]):
        for left in range(taps.shape[1]):
            shifted = pixels[:, top : top + rows : stride[0], left : left + columns : stride[1]]
            total = total + shifted.float() * taps[top, left]
    return total.to(x.dtype).contiguous().permute(0, 3, 1, 2)


def squeezed_sum(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    products = x.flatten(1)[:, None].float() * weight.flatten(1).float()
    return (products.sum(2) + bias).to(x.dtype)[:, :, None, None]


def rewrite_pointwise(match: Match, conv: Convolution) -> str | None:
    """Turn a small 1×1 convolution that is left into a matrix product, which adds its own bias."""
    output, kernel = match.output_node().meta["val"], conv.weight.meta["val"]
    sizes = (list(kernel.shape[2:]), list(conv.stride), list(conv.padding), conv.groups)
    is_pointwise = sizes == ([1, 1], [1, 1], [0, 0], 1)
    if not is_pointwise or conv.bias is None or output.numel() > MAX_SMALL_VALUES:
        return None
    match.replace_by_example(pointwise_product, conv[:3])
    return "pointwise"


def pointwise_product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    pixels = nhwc(x).permute(0, 2, 3, 1)
    return functional.linear(pixels, weight.flatten(1), bias).permute(0, 3, 1, 2)


def fuse(match: Match, conv: Convolution, residual: Any = None) -> str | None:
    """Give cuDNN the bias, any residual sum and the ReLU to do within its convolution."""
    if not suits_cudnn(match, conv) or not (residual is None or is_like_output(match, residual)):
        return None
    sizes = conv.sizes

    def fused(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        if residual is None:
            return torch.cudnn_convolution_relu(nhwc(x), weight, bias, *sizes)
        return torch.cudnn_convolution_add_relu(nhwc(x), weight, nhwc(residual), 1, bias, *sizes)

    match.replace_by_example(fused, [conv.x, conv.weight, conv.bias, residual])
    return "fused"


def fuse_with_shortcut(match: Match, *arguments: Any) -> str | None:
    """Fuse a sum of two convolutions. The first adds both biases, which saves the second a pass."""
    count = len(Convolution._fields)
    conv, shortcut = Convolution(*arguments[:count]), Convolution(*arguments[count:])
    same_shapes = all(is_like_output(match, node) for node in match.nodes)
    if not (suits_cudnn(match, conv) and same_shapes and conv.bias and shortcut.bias):
        return None

    def fused(x: Tensor, w: Tensor, b: Tensor, x2: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
        residual = nhwc(functional.conv2d(x2, w2, None, *shortcut.sizes))
        return torch.cudnn_convolution_add_relu(nhwc(x), w, residual, 1, b + b2, *conv.sizes)

    match.replace_by_example(fused, [*conv[:3], *shortcut[:3]])
    return "fused"


def suits_cudnn(match: Match, conv: Convolution) -> bool:
    image, kernel, output = (e.meta["val"] for e in (conv.x, conv.weight, match.output_node()))
    (node, *_) = (n for n in match.nodes if n.target is aten.convolution.default)
    return (
        conv.groups == 1
        and is_like_output(match, node)
        and not any(size % CHANNEL_MULTIPLE for size in kernel.shape[:2])
        and max(image.numel(), output.numel()) <= MAX_VALUES
    )


def is_like_output(match: Match, node: Any) -> bool:
    """Tell whether a term of the sum has the sum's shape and type, as cuDNN needs."""
    output = match.output_node().meta["val"]
    term = node.meta.get("val") if isinstance(node, torch.fx.Node) else None
    return isinstance(term, Tensor) and (term.shape, term.dtype) == (output.shape, output.dtype)


def nhwc(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


@functools.cache
def register_cudnn_operators() -> None:
    """Tell Inductor the shapes that cuDNN's fused operators give, and to keep their layout."""

    def output_of(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        shape = functional.conv2d(x, weight, None, *rest[-4:]).shape
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)

    for operator in (aten.cudnn_convolution_relu.default, aten.cudnn_convolution_add_relu.default):
        torch.library.register_fake(operator)(output_of)
        lowering.make_fallback(operator, lowering.constrain_to_fx_strides, warn=False)
