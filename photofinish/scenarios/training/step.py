"""One training step under a recipe, alone or under DDP or FSDP. Estimates trace the same code."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultAllGather,
    DefaultReduceScatter,
)
from torch.utils._pytree import tree_map_only

from photofinish.errors import Unavailable
from photofinish.loading.blocks import checkpoint_blocks, repeated_blocks
from photofinish.scenarios.training import objective
from photofinish.scenarios.training.batches import Batch
from photofinish.scenarios.training.precision import autocast, placed
from photofinish.scenarios.training.recipes import Recipe
from photofinish.scenarios.training.training_setup import TrainingSetup
from photofinish.system.compiler import captured_graphs

Phase = Callable[[str], AbstractContextManager[object]]


class Trainer:
    """Takes training steps. Creating it changes PyTorch's global settings.

    The module must already be on its device and converted by `placed`. A distributed recipe needs a
    process group, and may first try a batch of `trial_batch_size` examples.
    """

    def __init__(
        self,
        module: nn.Module,
        setup: TrainingSetup,
        recipe: Recipe,
        device: torch.device,
        trial_batch_size: int = 2,
    ) -> None:
        self._recipe, self._device = recipe, device
        if recipe.channels_last and not any(each.dim() == 4 for each in module.parameters()):
            raise Unavailable("the model has no 2-D convolution, so channels-last changes nothing")
        torch.backends.cuda.matmul.allow_tf32 = recipe.precision == "tf32"
        torch.backends.cudnn.benchmark = recipe.channels_last
        self._blocks = checkpoint_blocks(module) if recipe.checkpointing else 0
        self.scaler = torch.amp.GradScaler(device.type, enabled=recipe.autocast == "fp16")
        loss = setup.loss.to(device) if isinstance(setup.loss, nn.Module) else setup.loss

        def forward(inputs: dict[str, Tensor], targets: Any) -> Tensor:
            return loss(module(**inputs), targets)

        self._forward, self._strategy_facts = forward, {}
        module.train()
        if recipe.strategy:
            wrapped = STRATEGIES[recipe.strategy](
                module, device, lambda: self.loss(self.moved(setup.data.first(trial_batch_size)))
            )
            module, self.without_communication, self._strategy_facts = (
                wrapped.module,
                wrapped.without_communication,
                wrapped.ran,
            )
        self.optimizer = objective.make_optimizer(
            setup.optimizer, module.parameters(), recipe.fused
        )
        if recipe.compile:
            # A pool of compiler processes would still be starting up while the row is timed.
            config.compile_threads = 1
            mode = "reduce-overhead" if recipe.graphs else None
            self._forward = torch.compile(forward, dynamic=False, mode=mode)

    @property
    def ran(self) -> dict[str, Any]:
        recipe, settings = self._recipe, self.optimizer.defaults
        facts = {
            "precision": recipe.precision,
            "weights": recipe.weights,
            "autocast": recipe.autocast,
            "loss_scale": self.scaler.get_scale() if self.scaler.is_enabled() else None,
            "optimizer": type(self.optimizer).__name__,
            "fused": bool(settings.get("fused")),
            "checkpointed_blocks": self._blocks,
        }
        if self._device.type == "cuda" and not recipe.autocast and recipe.weights == "fp32":
            able = torch.cuda.is_tf32_supported()
            facts["tf32_matmuls"] = able and bool(torch.backends.cuda.matmul.allow_tf32)
            facts["tf32_convolutions"] = able and bool(torch.backends.cudnn.allow_tf32)
        return facts | self._strategy_facts | (_compiled(recipe) if recipe.compile else {})

    def step(self, batches: Iterator[Batch], phase: Phase) -> Tensor:
        """Takes one step and returns the loss, which stays on the device."""
        if self._recipe.graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with phase("data"):
            batch = next(batches)
        with phase("transfer"):
            batch = self.moved(batch)
        with phase("forward"):
            loss = self.loss(batch)
            scaled = self.scaler.scale(loss)
        with phase("backward"):
            scaled.backward()
        with phase("optimizer"):
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return loss.detach()

    def moved(self, batch: Batch) -> Batch:
        inputs, targets = tree_map_only(
            Tensor, lambda t: t.to(self._device, non_blocking=True), batch
        )
        return tree_map_only(
            Tensor, functools.partial(placed, recipe=self._recipe), inputs
        ), targets

    def loss(self, batch: Batch) -> Tensor:
        with autocast(self._recipe, self._device):
            return self._forward(*batch)


def _compiled(recipe: Recipe) -> dict[str, int]:
    if recipe.graphs and counters["inductor"]["cudagraph_skips"]:
        raise Unavailable("torch.compile could not capture this model in CUDA graphs")
    return captured_graphs()


class Replicated:
    """Wraps a module in DDP. `trial_loss` computes a loss, which reveals unused parameters."""

    def __init__(
        self, module: nn.Module, device: torch.device, trial_loss: Callable[[], Tensor]
    ) -> None:
        learning = [each for each in module.parameters() if each.requires_grad]
        gradients = torch.autograd.grad(trial_loss(), learning, allow_unused=True)
        unused = any(each is None for each in gradients)
        del gradients
        self.module = nn.parallel.DistributedDataParallel(module, find_unused_parameters=unused)
        self.without_communication = self.module.no_sync
        self.ran: dict[str, Any] = {"find_unused_parameters": unused}


class Sharded:
    """Applies FSDP to each repeated block of a module, and then to the whole."""

    def __init__(self, module: nn.Module, device: torch.device, _: Callable[[], Tensor]) -> None:
        mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
        blocks = repeated_blocks(module).values()
        self._units: list[Any] = [fully_shard(each, mesh=mesh) for each in (*blocks, module)]
        self.module = module
        self.ran: dict[str, Any] = {"sharded_blocks": len(blocks)}

    @contextlib.contextmanager
    def without_communication(self) -> Iterator[None]:
        """Replaces the collectives with local copies, which spoils the weights."""
        self._communicate(_OwnShardForAll(), _OwnPart())
        yield
        self._communicate(DefaultAllGather(), DefaultReduceScatter())

    def _communicate(self, gather: DefaultAllGather, scatter: DefaultReduceScatter) -> None:
        for unit in self._units:
            unit.set_custom_all_gather(gather)
            unit.set_custom_reduce_scatter(scatter)


STRATEGIES: dict[str, type[Replicated | Sharded]] = {"ddp": Replicated, "fsdp": Sharded}


class _OwnShardForAll(DefaultAllGather):
    """Fills the buffer with this rank's shard, since stale values could be slow to compute with."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        output_tensor.view(-1, len(input_tensor)).copy_(input_tensor.clone())


class _OwnPart(DefaultReduceScatter):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        output_tensor.copy_(input_tensor[: len(output_tensor)])
