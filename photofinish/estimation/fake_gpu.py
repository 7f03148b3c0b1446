"""Lets fake CUDA tensors through PyTorch's own CUDA code paths, in a process that has no GPU.

Autocast, dropout and the norms then choose what they would on a GPU. All of this changes the
process for good, so it belongs in a worker of its own.
"""

import functools
import os
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor
from torch.optim import optimizer
from torch.utils import backend_registration

DEVICE = torch.device("cuda", 0)
META = torch.device("meta")


def hide_gpus() -> None:
    """Hides all GPUs, so that an estimate is the same on any machine.

    Call it before CUDA starts.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@functools.cache
def simulate_cuda() -> None:
    """Makes PyTorch behave as if this process had a GPU."""
    # Autograd asks the current accelerator's driver for streams, so a dummy becomes the
    # accelerator.
    backend_registration._setup_privateuseone_for_python_backend("absent")
    vars(torch)["absent"].is_available = lambda: False
    # Autocast and loss scaling would switch themselves off, and optimizers go tensor by tensor.
    vars(torch.cuda.amp.common)["amp_definitely_not_available"] = lambda: False
    vars(torch.cuda)["is_bf16_supported"] = lambda *_, **__: True
    optimizer._foreach_supported_types.append(FakeTensor)
    vars(torch._C)["_conv_determine_backend_memory_format"] = _layout_of_cudnn
    # Fused SGD changes its tensors in place, but lacks the kernel that would say so.
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_sgd_", "Meta"):
        torch.library.impl("aten::_fused_sgd_", "Meta")(lambda *_, **__: None)


def _layout_of_cudnn(image: Tensor, weight: Tensor, backend: object) -> torch.memory_format:
    """cuDNN's output is channels-last if either operand is. Without a driver, PyTorch's is not."""
    layouts = {suggest_memory_format(each) for each in (image, weight)} - {torch.contiguous_format}
    return next(iter(layouts), torch.contiguous_format)


def in_autograd_engine() -> bool:
    """Tells whether a backward pass is in the engine or a gradient formula, and not in a module.

    The engine wants a stream for each CUDA tensor, so there such tensors claim to be on `meta`.
    """
    return torch._C._current_graph_task_id() == -1 or not torch.is_grad_enabled()


def with_cuda_device(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Puts on the GPU what a gradient formula creates beside a tensor that claims `meta`."""
    return kwargs | {"device": DEVICE} if kwargs.get("device") == META else kwargs
