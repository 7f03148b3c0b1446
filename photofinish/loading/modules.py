"""Wraps a model's module in the one form that every backend takes, and hashes weights and code."""

import ast
import copy
import dataclasses
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from photofinish.interfaces import Inputs
from photofinish.loading.graph_models import OnnxFile
from photofinish.loading.libraries import imported_class
from photofinish.storage.cache import digest_files
from photofinish.system.own_code import is_installed

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Flat(nn.Module):
    """A wrapper that takes tensors in order, as tracers need, and returns a flat tuple.

    The model gets its inputs by name. It gets copies of those in `copied`, which it changes in
    place. `traces` counts how often this process has traced a model.
    """

    traces = 0

    def __init__(
        self,
        model: nn.Module,
        names: Sequence[str],
        output_names: Sequence[str] = (),
        copied: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.model = model
        self.names, self.output_names, self.copied = map(tuple, (names, output_names, copied))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if torch.jit.is_tracing():
            Flat.traces += 1
        inputs = dict(zip(self.names, tensors, strict=True))
        for name in self.copied:
            inputs[name] = inputs[name].clone()
        output = self.model(**inputs)
        if isinstance(output, torch.Tensor):
            return (output,)
        return tuple([tensor for _, tensor in tensors_in(output)])


def named_outputs(module: nn.Module, inputs: Inputs) -> list[tuple[str, torch.Tensor]]:
    """Call the module, and return its outputs in the order of `Flat`, each with a unique name."""
    found = list(tensors_in(module(**inputs)))
    # A graph file keeps the names apart from the tensors.
    stored = dict(enumerate(getattr(module, "output_names", ())))
    names = [stored.get(index, name) or "output" for index, (name, _) in enumerate(found)]
    return [
        (f"{name}_{index}" if names.count(name) > 1 or name in inputs else name, found[index][1])
        for index, name in enumerate(names)
    ]


def on_host(output: torch.Tensor, batch_size: int, real: int | None = None) -> np.ndarray:
    """Copy the real examples' rows to the host, since a backend may reuse its output's buffer.

    An output that belongs to the whole batch, such as a loss or a recurrent state, makes one row.
    Types that FP32 cannot hold become float64.
    """
    output = torch.view_as_real(output) if output.is_complex() else output
    wide = output.dtype in (torch.float64, torch.int64, torch.int32)
    array = output.cpu().to(torch.float64 if wide else torch.float32, copy=True).numpy()
    return array[:real] if array.shape[:1] == (batch_size,) else array[None]


def float_types(module: nn.Module) -> list[torch.dtype]:
    """List the floating-point types of the weights and buffers, in the order that they occur."""
    tensors = (*module.parameters(), *module.buffers())
    return list(dict.fromkeys(each.dtype for each in tensors if each.is_floating_point()))


def in_fp32(module: nn.Module) -> nn.Module:
    """Return the module itself if it is FP32, and otherwise an FP32 copy."""
    if set(float_types(module)) <= {torch.float32}:
        return module
    # The older weight_norm keeps a computed weight as an attribute, which deepcopy refuses.
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    computed = (each for each in attributes if torch.is_tensor(each) and not each.is_leaf)
    return copy.deepcopy(module, {id(each): each.detach() for each in computed}).float()


def tensors_in(output: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield every tensor of a nested output with its innermost name, `logits` first."""
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    elif hasattr(output, "_asdict"):
        output = output._asdict()
    if isinstance(output, torch.Tensor):
        yield name, output
    elif isinstance(output, Mapping):
        for key in sorted(output, key=lambda key: key != "logits"):
            yield from tensors_in(output[key], str(key))
    elif isinstance(output, list | tuple):
        for item in output:
            yield from tensors_in(item, name)


@torch.no_grad()
def calibrate_batch_norm(module: nn.Module, inputs: Inputs) -> None:
    """Set batch norms so that random weights give outputs that depend on the input.

    With fresh statistics the signal fades layer by layer, and a constant would pass the check.
    """
    norms = [each for each in module.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    momenta = [each.momentum for each in norms]
    for norm in norms:
        if norm.affine:
            # A scale of zero would hide its whole branch from the check.
            norm.weight[norm.weight == 0] = 0.25
            # Deep random nets blow rounding errors up unless most units are active.
            norm.bias.fill_(1.0)
        norm.reset_running_stats()
        norm.momentum = None
        norm.train()
    if norms:
        module(**inputs)
    # Without a momentum, each layer of a training step would wait to read its batch count from the
    # GPU.
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
    module.eval()


def conv1d_class() -> Any:
    """Return the class of GPT-2's `Conv1D` layers in a tuple, or none if no model can have one."""
    return imported_class("transformers.pytorch_utils", "Conv1D")


def replace_conv1d(module: nn.Module) -> None:
    """Replace GPT-2's `Conv1D` layers with `nn.Linear`.

    A `Conv1D` is a linear layer with transposed weights, which PyTorch's tools do not recognize.
    """
    for name, layer in list(module.named_modules()):
        if isinstance(layer, conv1d_class()):
            linear = nn.Linear(len(layer.weight), len(layer.bias), device="meta")
            linear.weight, linear.bias = nn.Parameter(layer.weight.T.contiguous()), layer.bias
            module.set_submodule(name, linear)


def weights_hash(module: nn.Module) -> str:
    if isinstance(module, OnnxFile):
        return module.digest
    hasher = hashlib.sha256()
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        hasher.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
        hasher.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:16]


def code_hash(module: nn.Module, imported: Iterable[str]) -> str:
    """Hash the files of the module's classes, and the user's own files among `imported`."""
    files = _files(sys.modules[name] for name in imported if not name.startswith("photofinish."))
    own = {file for file in files if not is_installed(str(file))}
    own |= {neighbour for file in own for neighbour in _imported_neighbours(file)}
    kinds = {base for each in module.modules() for base in type(each).__mro__}
    kinds = {kind for kind in kinds if not _is_ours(kind.__module__)}
    return digest_files(own | _files(map(inspect.getmodule, kinds)))


def _is_ours(module: str) -> bool:
    """Return whether a module is part of photofinish, and so no part of a model's code.

    The built-in models are an exception, since their files are the model.
    """
    return module.startswith("photofinish.") and not module.startswith("photofinish.models.")


def _files(modules: Iterable[ModuleType | None]) -> set[Path]:
    names = (vars(module).get("__file__") for module in modules if module)
    return {Path(name) for name in names if name and Path(name).is_file()}


def _imported_neighbours(file: Path) -> Iterator[Path]:
    """Yield the files beside `file` that it imports.

    They are found in its source, because an import inside `forward` has not run yet.
    """
    nodes = ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                top = (getattr(node, "module", None) or alias.name).partition(".")[0]
                if top.isidentifier():
                    yield from file.parent.glob(f"{top}.py")
                    yield from file.parent.glob(f"{top}/**/*.py")
