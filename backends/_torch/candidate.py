"""Gives a user's own TorchScript or exported program the model's inputs and outputs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from photofinish import Build, Target, Variant
from photofinish.interfaces import Precision
from photofinish.loading import torch_archives
from photofinish.loading.graph_models import graph_operators, saved_in_training
from photofinish.loading.modules import float_types, tensors_in
from photofinish.loading.signatures import arguments_of

from .._common.candidates import check_shape, match_inputs, match_outputs
from .modules import save_module

QUANTIZED = re.compile("quantiz|int8|int4|_int_mm")
HALF: dict[torch.dtype, Precision] = {torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Opened:
    """A file's module, with the shape of each input where the file states it."""

    module: nn.Module
    inputs: dict[str, Sequence[Any] | None]
    output_names: list[str]


class Adapted(nn.Module):
    """A wrapper that feeds a file's module from the model's inputs, which `names` lists."""

    def __init__(self, module: nn.Module, names: list[str], sources: list[str | None]) -> None:
        super().__init__()
        self.module, self.names, self.sources = module, names, sources
        self.dtype = next(iter(float_types(module)), torch.float32)
        self.kept: list[int] = []
        self.pooling: nn.Module | None = None

    def every_output(self, given: dict[str, torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        first = next(iter(given.values()))
        inputs = (given[name] if name else torch.zeros_like(first) for name in self.sources)
        cast = (each.to(self.dtype) if each.is_floating_point() else each for each in inputs)
        return list(tensors_in(self.module(*cast)))

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        found = self.every_output(given := dict(zip(self.names, tensors, strict=True)))
        outputs = [found[index][1] for index in self.kept]
        return [self.pooling(outputs[0], given["attention_mask"])] if self.pooling else outputs


def variant_for(file: Path, allow_pickle: bool) -> Variant | None:
    if torch_archives.kind_of(file) is None:
        return None
    opened = _open(file, allow_pickle)
    if saved_in_training(opened.module):
        raise ValueError("it was saved in training mode")
    halves = [HALF[each] for each in float_types(opened.module) if each in HALF]
    stored = (each.dtype for each in opened.module.state_dict().values() if torch.is_tensor(each))
    quantized = torch.int8 in stored or any(map(QUANTIZED.search, graph_operators(opened.module)))
    sizes = (size for shape in opened.inputs.values() for size in (shape or [None] * 2)[1:])
    return Variant(
        name=file.name,
        precision="int8" if quantized else halves[0] if halves else "fp32",
        devices=("cpu",) if quantized else ("cpu", "cuda"),
        shapes="fixed" if all(isinstance(size, int) for size in sizes) else "free",
        options={"allow_pickle": allow_pickle},
    )


def build_candidate(build: Build, target: Target) -> Path:
    options = target.variant.options
    opened = _open(Path(options["file"]), options["allow_pickle"])
    sources = match_inputs(list(opened.inputs), target)
    for (name, shape), source in zip(opened.inputs.items(), sources, strict=True):
        if shape is not None:
            check_shape(name, shape, source, target)

    def make(folder: Path) -> None:
        adapted = Adapted(opened.module, list(target.example), sources)
        found = adapted.every_output({name: each.cpu() for name, each in target.example.items()})
        names = opened.output_names or [name for name, _ in found]
        shapes = [each.shape for _, each in found]
        adapted.kept, adapted.pooling = match_outputs(names, shapes, build.module())
        save_module(folder, adapted, {"pooling_added": bool(adapted.pooling)})

    return build.cached("torch-candidate", make, of=options["digest"])


def _open(file: Path, allow_pickle: bool) -> Opened:
    if torch_archives.kind_of(file) == "torchscript":
        module = torch.jit.load(file, map_location="cpu").eval()
        arguments = arguments_of(module)[0]
        needed = [each for each in arguments if not each.optional] or arguments
        return Opened(module, dict.fromkeys(each.name for each in needed), [])
    program = torch_archives.load_program(file, allow_pickle)
    values = torch_archives.inputs_of(program).items()
    shapes: dict[str, Any] = {name: list(e.shape) for name, e in values if torch.is_tensor(e)}
    names = torch_archives.output_names_of(program)
    return Opened(torch_archives.plain_graph(program), shapes, names)
