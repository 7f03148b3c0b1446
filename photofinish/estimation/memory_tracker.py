"""Extends PyTorch's memory tracker to record the order of allocations and each operator's work."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    unset_fake_temporarily,
)
from torch.distributed._tools.mem_tracker import MemTracker, _MemRefType, _UpdateType
from torch.distributed._tools.mod_tracker import ModTracker
from torch.utils._pytree import tree_leaves

from photofinish.estimation import fake_gpu, operators, values
from photofinish.estimation.trace import Block, Hardware, Operator
from photofinish.scenarios.training.batches import repeated

CATEGORIES = {"data": "other", "transfer": "other", "optimizer": "temporaries"}
DEVICE_OF = torch.ops.prim.device.default


class _ModuleStack(ModTracker):
    """Tracks the running modules, without the base class's hooks, which keep gradients alive."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[nn.Module] = []

    def _fw_pre_hook(self, mod: nn.Module, input: Any) -> None:
        self.running.append(mod)

    def _fw_post_hook(self, mod: nn.Module, input: Any, output: Any) -> None:
        self.running.pop()


class Tracer(MemTracker):
    """Records a step's allocations and operators. Enter it inside a fake tensor mode.

    `names` maps each module to its own name and the name of its repeated block.
    """

    def __init__(
        self, hardware: Hardware, names: Mapping[nn.Module, tuple[str, str]], timed: bool
    ) -> None:
        super().__init__()
        self._mod_tracker = self._stack = _ModuleStack()
        self._hardware, self._names, self._timed = hardware, names, timed
        self.device = fake_gpu.DEVICE if hardware.kind == "cuda" else values.CPU
        self._live: dict[object, Block] = {}
        self._libraries: set[bool] = set()
        self._phase, self._time = "", 0.0
        self._dispatches, self._has_waited = 0, False
        self.blocks: list[Block] = []
        self.operators: list[Operator] = []
        self.spans: dict[str, tuple[float, float]] = {}
        self.guessed: str | None = None

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._phase, self._dispatches, start = name, 0, self._time + 1
        yield
        self.spans[name] = (start, self._time)
        self._phase, self._time = "", self._time + 1

    def label(self, tensor: Tensor, category: str, module: nn.Module | None = None) -> None:
        """Sets a tensor's category, and starts to track it if it was made before the step."""
        self._track(_MemRefType.OTH, tensor)
        if block := self._live.get(self._WINFO[tensor.untyped_storage()][0]):
            block.category = category
            if module is not None:
                block.module, block.unit = self._names[module]

    def faked(self, real: Tensor, size: int | None = None) -> Tensor:
        """Makes a fake copy on the device. With a `size`, a batch's examples repeat up to it."""
        shape = real.shape if size is None else (size, *real.shape[1:])
        fake = torch.empty(shape, dtype=real.dtype, device=self.device)
        if values.is_small(fake):
            with unset_fake_temporarily(), torch.utils._python_dispatch._disable_current_modes():
                values.remember(fake, real.clone() if size is None else repeated(real, size))
        return fake

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        claims_meta = self._phase == "backward" and self._hardware.kind == "cuda"
        if claims_meta and fake_gpu.in_autograd_engine():
            if func is DEVICE_OF and args[0].device.type == "cuda":
                return fake_gpu.META
            kwargs = fake_gpu.with_cuda_device(kwargs)
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        self._time, self._dispatches = self._time + 1, self._dispatches + 1
        arguments = (args, kwargs)
        inputs = values.tensors_of(arguments)
        if torch.Tag.data_dependent_output in func.tags and inputs[0].device.type != "cpu":
            self._has_waited = True
        try:
            result = super().__torch_dispatch__(func, types, args, kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            return self._answer(func, arguments, inputs)
        outputs: list[Tensor] = [
            each for each in tree_leaves(result) if isinstance(each, FakeTensor)
        ]
        values.follow(func, arguments, inputs, outputs)
        when = {"phase": self._phase, "recomputed": self._recomputing}
        when |= {"dispatches": self._dispatches, "waits": self._has_waited}
        found = operators.describe(func, arguments, result, self._hardware, self._timed, **when)
        if found and self._phase:
            self.operators.append(found)
            self._dispatches, self._has_waited = 0, False
            self._add_workspaces(func, arguments, result)
        return result

    @property
    def _recomputing(self) -> bool:
        return self._stack.is_bw and torch.is_grad_enabled()

    def _answer(self, func: Any, arguments: Any, inputs: list[Tensor]) -> Any:
        """Runs an operator that needs values. If they are unknown, the trace is a guess."""
        deciding = inputs[1:] if func.__name__.startswith(("index", "masked_select")) else inputs
        unknown = any(values.value_of(each) is None for each in deciding)
        if unknown and self._phase != "optimizer":
            self.guessed = "the model branches on values that fake tensors lack"

        def tracked(real: Tensor) -> Tensor:
            self._track(_MemRefType.ACT, fake := self.faked(real))
            return fake

        return values.answer(func, arguments, tracked)

    def _add_workspaces(self, func: Any, arguments: Any, result: Any) -> None:
        now = self._time
        if size := operators.workspace_bytes(func, arguments, result, self._hardware):
            self.blocks.append(Block(size=size, category="temporaries", born=now, died=now + 0.1))
        size = operators.library_bytes(func, self._hardware)
        if size and self._stack.is_bw not in self._libraries:
            self._libraries.add(self._stack.is_bw)
            self.blocks.append(Block(size=size, category="other", born=now))

    def _update_snap(self, u_type: Any, winfo: Any, *_: Any, **__: Any) -> None:
        if winfo.device.type != self._hardware.kind or u_type == _UpdateType.REF:
            return
        if old := self._live.pop(winfo, None):
            old.died = self._time + 0.5
        if u_type != _UpdateType.DEL:
            known = (self._names[each] for each in self._stack.running[::-1] if each in self._names)
            module, unit = next(known, ("", ""))
            gradient = self._phase == "backward" and not self._recomputing
            category = "temporaries" if gradient else CATEGORIES.get(self._phase, "activations")
            self._live[winfo] = block = Block(
                size=winfo.size, category=category, module=module, unit=unit, born=self._time
            )
            self.blocks.append(block)

    def _update_peak_stats(self, peak_state: Any) -> None:
        """Does nothing, since `allocator.peak_of` finds the peak later."""
