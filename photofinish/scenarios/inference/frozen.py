"""Finds the branches and values that depend on the data, which a trace freezes.

PyTorch's tracer warns of these too, but also of every assertion about a shape. So this follows
the inputs' values through a trace, and notes where Python reads one.
"""

import linecache
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from photofinish.interfaces import Inputs
from photofinish.loading.modules import on_host
from photofinish.loading.state import kept_state
from photofinish.quality.distances import outputs_agree

# How a tensor depends on the data: in its values only, or in its shape too.
VALUES, SHAPE = 1, 2
READ_VALUES = {"__bool__", "__int__", "__float__", "__index__", "__complex__", "__contains__"}
READ_VALUES |= {"item", "tolist", "numpy", "__array__", "equal", "allclose", "is_nonzero", "data"}
READ_LENGTH = {"__len__", "__iter__", "unbind", "split", "chunk"}
USE_SHAPE_ONLY = {"size", "shape", "numel", "nelement", "stride"}
USE_FIRST_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
SELECT = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "nms"}
FACTORS = (10, 100, 0.1, 0.01, -1)
TOLERANCE = 1e-3
MAX_NAMED = 3


def frozen_in_trace(
    module: nn.Module, example: Inputs, repeatable: bool
) -> tuple[str | None, str | None]:
    """Gives a sentence on what a trace of the module freezes, and one if that changes answers.

    Scaled inputs show whether it matters, but only for a `repeatable` model.
    """
    inputs, watcher = tuple(example.values()), _Watcher()
    watcher.depends.update(dict.fromkeys(inputs, VALUES))
    try:
        with kept_state(module):
            traced = torch.jit.trace(_Watched(module, watcher), inputs, check_trace=False)
    except Exception:
        # The backend's own trace then came to nothing either, and it built the graph another way.
        return None, None
    if not watcher.lines:
        return None, None
    lines = "; ".join(list(watcher.lines)[:MAX_NAMED])
    frozen = f"Tracing froze a branch or value that depends on the data, at {lines}."
    cure = "Write it with tensor operators such as torch.where, or use an eager or compile variant."
    if not (repeatable and any(each.is_floating_point() for each in inputs)):
        return f"{frozen} Other inputs may get wrong answers. {cure}", None
    if factor := next((f for f in FACTORS if _differs(traced, module, inputs, f)), None):
        shown = f"inputs multiplied by {factor:g} get wrong answers"
        fault = f"tracing froze a branch or value at {lines}, and {shown}"
        return f"{frozen} It matters: {shown}. {cure}", fault
    return f"{frozen} Scaled inputs got right answers, but others may not. {cure}", None


def _differs(traced: Any, module: nn.Module, inputs: Sequence[Tensor], factor: float) -> bool:
    scaled = [each * factor if each.is_floating_point() else each for each in inputs]
    try:
        expected = module(*scaled)
    except Exception:
        # The model itself refuses such inputs, so they have no right answer.
        return False
    try:
        pairs = zip(traced(*scaled), expected, strict=True)
        return not all(outputs_agree(on_host(a, 0), on_host(b, 0), TOLERANCE) for a, b in pairs)
    except RuntimeError:
        return True


class _Watched(nn.Module):
    def __init__(self, module: nn.Module, watcher: TorchFunctionMode) -> None:
        super().__init__()
        self.module, self.watcher = module, watcher

    def forward(self, *inputs: Tensor) -> Any:
        with self.watcher:
            return self.module(*inputs)


class _Watcher(TorchFunctionMode):
    """Marks each tensor that depends on the data, and collects the lines that read one."""

    def __init__(self) -> None:
        super().__init__()
        self.depends: Any = WeakIdKeyDictionary()
        self.lines: dict[str, None] = {}

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = function.__name__
        if name == "__get__":
            name = function.__self__.__name__  # type: ignore[attr-defined]
        used = args[:1] if name in USE_FIRST_ONLY else (args, kwargs)
        level = max(map(self._level, tree_leaves(used)), default=0)
        if name in USE_SHAPE_ONLY or name.endswith("_like"):
            level = SHAPE if level == SHAPE else 0
        elif name.startswith("new_"):
            level = max(map(self._level, tree_leaves((args[1:], kwargs))), default=0)
        if not level:
            return result
        builds_constant = name in ("tensor", "as_tensor") and isinstance(args[0], list | tuple)
        if name in READ_VALUES or builds_constant or (name in READ_LENGTH and level == SHAPE):
            self.lines[_calling_line()] = None
        if name in SELECT or self._selects(name, args):
            level = SHAPE
        written = list(result) if isinstance(result, torch.Size) else tree_leaves(result)
        if name == "__setitem__" or (args and result is args[0]):
            written += [args[0], getattr(args[0], "_base", None)]
        for tensor in (each for each in written if isinstance(each, Tensor)):
            self.depends[tensor] = max(level, self._level(tensor))
        return result

    def _level(self, value: object) -> int:
        if isinstance(value, slice):
            return SHAPE if self._level(value.start) or self._level(value.stop) else 0
        return self.depends.get(value, 0) if isinstance(value, Tensor) else 0

    def _selects(self, name: str, args: Any) -> bool:
        """Tells whether a call picks elements by a mask, so that the data decides their count."""
        indices = tree_leaves(args[1:]) if name == "__getitem__" else []
        masks = (each for each in indices if getattr(each, "dtype", None) == torch.bool)
        return any(map(self._level, masks)) or (name == "where" and len(args) == 1)


def _calling_line() -> str:
    """Names the innermost line outside PyTorch, with its source where that can be read."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, line).strip()[:100]
    return f"{Path(file).name}:{line} ({source})" if source else f"{Path(file).name}:{line}"
