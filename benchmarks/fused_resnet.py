"""A ResNet written by hand on cuDNN's fused operators, in FP16 and channels-last."""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

LAYOUT = {"device": "cuda", "dtype": torch.float16, "memory_format": torch.channels_last}


def folded(conv: Any, norm: Any) -> Any:
    return fuse_conv_bn_eval(conv, norm).to(**LAYOUT)


def with_relu(conv: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
    sizes = (conv.stride, conv.padding, conv.dilation, conv.groups)
    if residual is None:
        return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *sizes)
    return torch.cudnn_convolution_add_relu(x, conv.weight, residual, 1, conv.bias, *sizes)


def unshuffled(tensor: torch.Tensor) -> torch.Tensor:
    return functional.pad(functional.pixel_unshuffle(tensor, 2), (0, 0, 0, 0, 0, 4)).to(**LAYOUT)


def fused_resnet(name: str, unshuffles: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """With `unshuffles`, the first convolution is a 4×4 one on 16 channels of unshuffled pixels."""
    model = torchvision.models.get_model(name).eval()
    stem, head, blocks = folded(model.conv1, model.bn1), model.fc.cuda().half(), []
    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        numbers = (n for n in "123" if hasattr(block, f"conv{n}"))
        convs = [folded(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in numbers]
        blocks.append((convs, block.downsample and folded(*block.downsample)))
    if unshuffles:
        stem.weight.data = unshuffled(functional.pad(stem.weight, (1, 0, 1, 0)))
        stem.stride, stem.padding = (1, 1), (0, 0)

    def forward(x: torch.Tensor) -> torch.Tensor:
        x = with_relu(stem, unshuffled(functional.pad(x, (4, 2, 4, 2))) if unshuffles else x)
        x = functional.max_pool2d(x, 3, 2, 1)
        for (*inner, last), shortcut in blocks:
            residual = shortcut(x) if shortcut else x
            for conv in inner:
                x = with_relu(conv, x)
            x = with_relu(last, x, residual)
        return head(x.mean((2, 3)))

    return forward
