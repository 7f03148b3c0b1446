"""DDP and FSDP around a module, and each with its communication switched off."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultAllGather,
    DefaultReduceScatter,
)

from photofinish.loading.blocks import repeated_blocks


class Replicated:
    """`probe` gives a loss, from which parameters that take no part in it are found."""

    def __init__(
        self, module: nn.Module, device: torch.device, probe: Callable[[], Tensor]
    ) -> None:
        learning = [each for each in module.parameters() if each.requires_grad]
        gradients = torch.autograd.grad(probe(), learning, allow_unused=True)
        unused = any(each is None for each in gradients)
        del gradients
        self.module = nn.parallel.DistributedDataParallel(module, find_unused_parameters=unused)
        self.silenced = self.module.no_sync
        self.ran: dict[str, Any] = {"find_unused_parameters": unused}


class Sharded:
    def __init__(self, module: nn.Module, device: torch.device, _: Callable[[], Tensor]) -> None:
        mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
        blocks = repeated_blocks(module).values()
        self._units: list[Any] = [fully_shard(each, mesh=mesh) for each in (*blocks, module)]
        self.module = module
        self.ran: dict[str, Any] = {"sharded_blocks": len(blocks)}

    @contextlib.contextmanager
    def silenced(self) -> Iterator[None]:
        """This spoils the weights."""
        self._communicate(_OwnShardForAll(), _OwnPart())
        yield
        self._communicate(DefaultAllGather(), DefaultReduceScatter())

    def _communicate(self, gather: DefaultAllGather, scatter: DefaultReduceScatter) -> None:
        for unit in self._units:
            unit.set_custom_all_gather(gather)
            unit.set_custom_reduce_scatter(scatter)


STRATEGIES: dict[str, type[Replicated | Sharded]] = {"ddp": Replicated, "fsdp": Sharded}


class _OwnShardForAll(DefaultAllGather):
    """The buffer has to be filled: whatever lay in it could be slow to compute with."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        output_tensor.view(-1, len(input_tensor)).copy_(input_tensor.clone())


class _OwnPart(DefaultReduceScatter):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        output_tensor.copy_(input_tensor[: len(output_tensor)])
