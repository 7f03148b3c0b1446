"""Test the compiler's pass over convolutions, against PyTorch's own convolution."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from photofinish.backends._torch import convolutions
from torch import nn
from torch._inductor import config
from torch.nn import functional

SIZES = st.tuples(st.integers(7, 12), st.integers(7, 12))
PADDINGS = st.tuples(st.integers(0, 3), st.integers(0, 3))
WINDOWS = st.tuples(st.integers(1, 7), st.integers(1, 7))


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.quick
@given(st.integers(1, 4), SIZES, WINDOWS, PADDINGS)
def test_the_unshuffled_stem_is_a_convolution_of_stride_two(channels, size, window, padding):
    tensors = drawn((2, channels, *size), (5, channels, *window), (5,))
    ours, theirs = (
        convolutions.unshuffled_stem(*tensors, padding),
        functional.conv2d(*tensors, 2, padding),
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@given(SIZES, WINDOWS, st.tuples(st.integers(1, 3), st.integers(1, 3)), PADDINGS)
def test_the_sum_of_shifted_images_is_a_depthwise_convolution(size, window, stride, padding):
    tensors = drawn((2, 5, *size), (5, 1, *window), (5,))
    ours = convolutions.depthwise_sum(*tensors, stride, padding)
    theirs = functional.conv2d(*tensors, stride, padding, groups=5)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("form", "size"),
    [(convolutions.squeezed_sum, (1, 1)), (convolutions.pointwise_product, (3, 4))],
)
def test_a_window_of_one_pixel_is_a_product(form, size):
    tensors = drawn((2, 6, *size), (5, 6, 1, 1), (5,))
    torch.testing.assert_close(form(*tensors), functional.conv2d(*tensors))


class Block(nn.Module):
    """Three convolutions and whatever `joined` makes of them."""

    def __init__(self, joined, groups=1):
        super().__init__()
        self.stem, self.joined = nn.Conv2d(3, 8, 3, 2, 1), joined
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1, groups=groups), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return self.joined(self.a, self.b, self.stem(x).tanh())


CASES = {
    "activation": (lambda a, b, x: b(a(x).relu()).relu(), {"fused": 2}),
    "residual": (lambda a, b, x: (x + b((a(x) + x).relu())).relu(), {"fused": 2}),
    "shortcut": (lambda a, b, x: (a(x) + b(x)).relu(), {"fused": 1}),
    "scaled sum": (lambda a, b, x: torch.add(a(x), x, alpha=2).relu(), {}),
    "number": (lambda a, b, x: (a(x) + 1).relu(), {}),
    "broadcast": (lambda a, b, x: (a(x) + x.mean((2, 3), keepdim=True)).relu(), {}),
    "read twice": (lambda a, b, x: (y := a(x)).relu() * y, {}),
    "depthwise": (lambda a, b, x: b(a(x).relu()).flatten(1), {"depthwise": 1, "pointwise": 1}),
    "squeezed": (lambda a, b, x: x * b(x.mean((2, 3), keepdim=True)).relu(), {"squeezed": 1}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_each_convolution_gets_the_form_that_computes_it(case, device):
    """Only a GPU has the fused operators, so the CPU just counts them."""
    (joined, expected), rewrites = CASES[case], convolutions.FasterConvolutions()
    block = Block(joined, groups=8 if case == "depthwise" else 1)
    block = block.to(device, torch.float16, memory_format=torch.channels_last).eval()
    x = drawn((2, 3, 16, 16))[0].to(device, torch.float16, memory_format=torch.channels_last)
    if device == "cpu":
        traced = torch.fx.experimental.proxy_tensor.make_fx(
            lambda weights, x: torch.func.functional_call(block, weights, x), tracing_mode="fake"
        )(dict(block.named_parameters()), x)
        rewrites(traced.graph)
    else:
        torch.compiler.reset()
        with config.patch(freezing=True, joint_custom_post_pass=rewrites, compile_threads=1):
            torch.testing.assert_close(torch.compile(block)(x), block(x), atol=0.01, rtol=0)
    assert rewrites.counts == {"stem": 1} | expected
