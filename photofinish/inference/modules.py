"""A model's module in the one form that every backend can take, and its fingerprint."""

import ast
import dataclasses
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from photofinish.cache import digest_files
from photofinish.inference.opaque import OnnxFile
from photofinish.interfaces import Inputs


class Flat(nn.Module):
    """Takes tensors in order, as tracers need, and hands them on by name. Returns a flat tuple."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.names = tuple(names)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        output = self.model(**dict(zip(self.names, tensors, strict=True)))
        return (
            (output,)
            if isinstance(output, torch.Tensor)
            else tuple([t for _, t in tensors_in(output)])
        )


def named_outputs(module: nn.Module, inputs: Inputs) -> list[tuple[str, torch.Tensor]]:
    """In the order of `Flat`. A graph file keeps the names apart from the tensors."""
    found = list(tensors_in(module(**inputs)))
    names = dict(enumerate(getattr(module, "output_names", ())))
    return [(names.get(i, name) or "unnamed", tensor) for i, (name, tensor) in enumerate(found)]


def tensors_in(output: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor of a nested output under its innermost name, `logits` first."""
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
    """Makes random weights give outputs that depend on the input, as trained ones do.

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
    # Without one, each layer of a training step would wait for the GPU to read its count.
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
    module.eval()


def replace_conv1d(module: nn.Module) -> None:
    """GPT-2's `Conv1D` is a linear layer with transposed weights, which PyTorch passes over."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, Conv1D):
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
    """Covers the files of the module's classes, and the user's own files among `imported`."""
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    own = {
        file
        for file in _files(sys.modules[name] for name in imported)
        if not any(map(file.is_relative_to, libraries))
    }
    own |= {neighbour for file in own for neighbour in _imported_neighbours(file)}
    kinds = {base for each in module.modules() for base in type(each).__mro__}
    return digest_files(own | _files(map(inspect.getmodule, kinds)))


def _files(modules: Iterable[ModuleType | None]) -> set[Path]:
    names = (vars(module).get("__file__") for module in modules if module)
    return {Path(name) for name in names if name and Path(name).is_file()}


def _imported_neighbours(file: Path) -> Iterator[Path]:
    """From its source, since what it imports inside `forward` has not been loaded yet."""
    nodes = ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                top = (getattr(node, "module", None) or alias.name).partition(".")[0]
                if top.isidentifier():
                    yield from file.parent.glob(f"{top}.py")
                    yield from file.parent.glob(f"{top}/**/*.py")
