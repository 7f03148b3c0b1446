"""A copy of a model on fake tensors, on which a scenario runs the step that it wants traced."""

import contextlib
import copy
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from photofinish.estimation import attention, fake_gpu
from photofinish.estimation.memory_tracker import Tracer
from photofinish.estimation.trace import Case, Trace
from photofinish.loading.blocks import repeated_blocks
from photofinish.scenarios.training.precision import autocast, placed


class FakeModel(contextlib.ExitStack):
    """A copy of a module with fake tensors in the case's types. Entering it starts the trace."""

    def __init__(self, module: nn.Module, case: Case) -> None:
        super().__init__()
        self._case, self._kernels = case, set[str]()
        self._original = module
        self._fakes: dict[int, Tensor] = {}

    def __enter__(self) -> "FakeModel":
        hardware = self._case.hardware
        # Transformers would refuse to read a fake tensor, though the values that it needs are
        # known.
        if import_utils := sys.modules.get("transformers.utils.import_utils"):
            vars(import_utils)["is_fake_tensor"] = lambda _: False
        # The fused encoder hides its temporaries, and cuDNN's recurrent layers need a driver.
        torch.backends.mha.set_fastpath_enabled(False)
        recurrent = any(isinstance(each, nn.RNNBase) for each in self._original.modules())
        vars(torch._C)["_set_cudnn_enabled"](not recurrent)
        if hardware.kind == "cuda":
            fake_gpu.simulate_cuda()
            self._kernels = self.enter_context(attention.as_on(hardware.capability))
        self.module = _sharing_copy(self._original)
        units = repeated_blocks(self.module)
        names = {
            part: (name, next((u for u in units if f"{name}.".startswith(f"{u}.")), ""))
            for name, part in self.module.named_modules()
        }
        self.tracer = Tracer(hardware, names, self._case.timed)
        if recurrent and hardware.kind == "cuda":
            self.tracer.guessed = "recurrent layers are traced step by step, not as cuDNN runs them"
        self.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        self._make_fake(self.module)
        for part in self.module.modules():
            for tensor in part.buffers(recurse=False):
                self.tracer.label(tensor, "buffers", part)
            for tensor in part.parameters(recurse=False):
                self.tracer.label(tensor, "parameters", part)
        self.enter_context(self.tracer)
        return self

    def fake_copy(self, other: nn.Module) -> nn.Module:
        """Copies a further module, such as a loss, onto fake tensors."""
        self._make_fake(copied := _sharing_copy(other))
        return copied

    def weights(self) -> Iterator[tuple[nn.Module, nn.Parameter]]:
        """Yields each parameter with the module that owns it."""
        return (
            (p, weight) for p in self.module.modules() for weight in p.parameters(recurse=False)
        )

    def batch(self, example: Any) -> Any:
        """Returns the example's tensors as fake ones with the case's batch size."""
        return tree_map_only(Tensor, lambda t: self.tracer.faked(t, self._case.batch_size), example)

    @contextlib.contextmanager
    def inferring(self) -> Iterator[None]:
        torch.backends.cuda.matmul.allow_tf32 = self._case.recipe.precision == "tf32"
        with torch.no_grad(), autocast(self._case.recipe, self.tracer.device):
            yield

    def trace(self, repeats: dict[str, int] | None = None) -> Trace:
        return Trace(
            blocks=[dataclasses.replace(each) for each in self.tracer.blocks],
            operators=self.tracer.operators,
            spans=self.tracer.spans,
            parameters=sum(each.numel() for each in self.module.parameters()),
            attention=sorted(self._kernels),
            guessed=self.tracer.guessed,
            repeats=repeats or {},
        )

    def _make_fake(self, module: nn.Module) -> None:
        """Replaces the module's tensors with fake ones. Weights that were tied stay tied."""
        for part in module.modules():
            holders: tuple[Any, ...] = (part._parameters, part._buffers, vars(part))
            for holder in holders:
                for name, real in list(holder.items()):
                    if isinstance(real, Tensor):
                        holder[name] = self._fake(real, holder is part._parameters)

    def _fake(self, real: Tensor, is_weight: bool) -> Tensor:
        if id(real) not in self._fakes:
            if real.is_floating_point() or real.is_meta:
                like = torch.empty(real.shape, dtype=real.dtype, device=self.tracer.device)
                fake = placed(like, self._case.recipe)
            else:
                fake = self.tracer.faked(real)
            self._fakes[id(real)] = nn.Parameter(fake, real.requires_grad) if is_weight else fake
            # The callback keeps the real tensor alive, so that no other tensor can get its id.
            self.callback(id, real)
        return self._fakes[id(real)]


def _sharing_copy(module: nn.Module) -> nn.Module:
    """Copies a module's structure and shares its tensors."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return copy.deepcopy(module, {id(each): each for each in tensors})
