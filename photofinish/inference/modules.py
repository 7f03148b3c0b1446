"""A model's module in the one form that every backend can take, and its fingerprint."""

import dataclasses
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

import torch
from torch import nn

from photofinish.cache import digest_files
from photofinish.interfaces import Inputs


class Flat(nn.Module):
    """Takes tensors in order, as tracers need, and hands them on by name. Returns a flat tuple."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.names = tuple(names)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        output = self.model(**dict(zip(self.names, tensors, strict=True)))
        return (output,) if isinstance(output, torch.Tensor) else tuple(_tensors(output))


def _tensors(output: object) -> Iterator[torch.Tensor]:
    """Every tensor of a nested output, `logits` first."""
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    elif hasattr(output, "_asdict"):
        output = output._asdict()
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping):
        for key in sorted(output, key=lambda key: key != "logits"):
            yield from _tensors(output[key])
    elif isinstance(output, list | tuple):
        for item in output:
            yield from _tensors(item)


@torch.no_grad()
def calibrate_batch_norm(module: nn.Module, inputs: Inputs) -> None:
    """Makes random weights give outputs that depend on the input, as trained ones do.

    With fresh statistics the signal fades layer by layer, and a constant would pass the check.
    """
    norms = [each for each in module.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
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
    module.eval()


def weights_hash(module: nn.Module) -> str:
    hasher = hashlib.sha256()
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        hasher.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
        hasher.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:16]


def code_hash(module: nn.Module, imported: Iterable[str]) -> str:
    """Covers the files of the module's classes, and the user's own files among `imported`."""
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    own = (vars(sys.modules[name]).get("__file__") for name in imported if sys.modules.get(name))
    files: set[Any] = {file for file in own if file and not file.startswith(tuple(libraries))}
    for file in [each for each in files if each.endswith(".py")]:
        # Neighbours that it imports only inside a function are not loaded yet.
        finder = ModuleFinder([str(Path(file).parent)])
        finder.run_script(file)
        files |= {getattr(each, "__file__", None) for each in finder.modules.values()}
    for kind in {base for each in module.modules() for base in type(each).__mro__}:
        files.add(getattr(inspect.getmodule(kind), "__file__", None))
    return digest_files(Path(file) for file in files if file and Path(file).is_file())
