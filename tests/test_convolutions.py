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


class Block(nn.Module):
    """Three convolutions and whatever `joined` makes of them."""

    def __init__(self, joined, groups=1):
        super().__init__()
        self.stem, self.joined = nn.Conv2d(3, 8, 3, 2, 1), joined
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1, groups=groups), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return self.joined(self.a, self.b, self.stem(x).tanh())


CASES = {
    "activation": (lambda a, b, x: b(a(x).relu()).relu(), 2),
    "residual": (lambda a, b, x: (x + b((a(x) + x).relu())).relu(), 2),
    "shortcut": (lambda a, b, x: (a(x) + b(x)).relu(), 1),
    "scaled sum": (lambda a, b, x: torch.add(a(x), x, alpha=2).relu(), 0),
    "number": (lambda a, b, x: (a(x) + 1).relu(), 0),
    "broadcast": (lambda a, b, x: (a(x) + x.mean((2, 3), keepdim=True)).relu(), 0),
    "read twice": (lambda a, b, x: (y := a(x)).relu() * y, 0),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_only_what_cudnn_computes_is_fused(case, device):
    """Only a GPU has the fused operators, so the CPU just counts them."""
    (joined, fused), rewrites = CASES[case], convolutions.FasterConvolutions()
    block = Block(joined).to(device, torch.float16, memory_format=torch.channels_last).eval()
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
    assert (rewrites.counts["stem"], rewrites.counts["fused"]) == (1, fused)
