"""One training step under a recipe. The same code is measured, and traced on fake tensors."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch.utils._pytree import tree_map_only

from photofinish.errors import Unavailable
from photofinish.loading.blocks import checkpoint_blocks
from photofinish.loading.language_models import DTYPES
from photofinish.scenarios.training import objective
from photofinish.scenarios.training.batches import Batch
from photofinish.scenarios.training.recipes import Recipe
from photofinish.scenarios.training.strategies import STRATEGIES
from photofinish.scenarios.training.training_setup import TrainingSetup
from photofinish.system.compiler import captured_graphs

Phase = Callable[[str], AbstractContextManager[object]]


def placed(tensor: Tensor, recipe: Recipe) -> Tensor:
    """A weight, buffer or input in the recipe's type and layout."""
    if not tensor.is_floating_point():
        return tensor
    tensor = tensor.to(DTYPES[recipe.weights])
    images = recipe.channels_last and tensor.dim() == 4
    return tensor.to(memory_format=torch.channels_last) if images else tensor


def autocast(recipe: Recipe, device: torch.device) -> torch.autocast:
    narrow = recipe.autocast
    return torch.autocast(device.type, DTYPES[narrow or "bf16"], enabled=bool(narrow))


class Trainer:
    """The module is on its device and `placed` already. This changes PyTorch's global settings.

    A distributed recipe needs a process group, and may first try a batch of `probed` examples.
    """

    def __init__(
        self,
        module: nn.Module,
        setup: TrainingSetup,
        recipe: Recipe,
        device: torch.device,
        probed: int = 2,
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

        self._forward, self._spread_facts = forward, {}
        module.train()
        if recipe.strategy:
            spread = STRATEGIES[recipe.strategy](
                module, device, lambda: self.loss(self.moved(setup.data.first(probed)))
            )
            module, self.silenced, self._spread_facts = spread.module, spread.silenced, spread.ran
        self.optimizer = objective.made(setup.optimizer, module.parameters(), recipe.fused)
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
        return facts | self._spread_facts | (_compiled(recipe) if recipe.compile else {})

    def step(self, batches: Iterator[Batch], phase: Phase) -> Tensor:
        """Gives the loss, which stays on the device."""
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
