"""Compiles a tuned module ahead of time, into a package that needs no compiler and no pickle."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from photofinish import Target, Unavailable
from photofinish.interfaces import Inputs
from photofinish.quality.distances import outputs_agree

from .._common.artifacts import call_on_copy
from .._common.cuda import buffers_like
from .._common.loaders import CALL_MODULE, CAPTURE, torch_loader
from .packing import Packed, capture_packed, slot_counts

PACKAGE_FILE = "model.pt2"
# A package fuses operators that the module runs one by one, so it rounds in other places.
TOLERANCES = {"fp32": 0.01, "fp16": 0.05, "bf16": 0.2, "int8": 0.2, "fp8": 0.3}


def package_loader(
    tuned: Any, packed: bool, target: Target, folder: Path, settings: Mapping[str, Any]
) -> str:
    """Write the package into `folder`, try it, and return the source of its loader.

    With buckets, the one package takes any size of their free axes.
    """
    module, examples = tuned, list(target.buckets or [target.example])
    if packed:
        module = Packed(tuned, list(target.example))
        examples = [{"slots": _all_slots(each), **each} for each in examples]
    example = buffers_like(examples[len(examples) // 2])
    free, rank = torch.export.ShapesCollection(), len(target.free_axes)
    for tensor in example.values() if target.buckets else ():
        axes = range(tensor.dim() - rank, tensor.dim())
        free[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    # Exporting traces with cuDNN off. From its cache, the compiler would get the wrong layouts.
    with torch._dynamo.config.patch(fake_tensor_cache_enabled=False):
        program = torch.export.export(module, tuple(example.values()), dynamic_shapes=free)
    max_size = min((each.upper for each in program.range_constraints.values()), default=None)
    torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(folder / PACKAGE_FILE),
        inductor_configs={**settings, "cpp.dynamic_threads": True},
    )
    limit = int(max_size) if max_size is not None and max_size.is_Integer else None
    inputs = [
        (str(each.dtype), list(each.shape[: each.dim() - rank * bool(target.buckets)]), each.dim())
        for each in target.example.values()
    ]
    arguments = (target.device.type, platform_of(target.device.type), inputs, limit)
    _try_out(Package(folder / PACKAGE_FILE, *arguments), module, examples, target)
    return _loader_source(arguments, packed, target)


def _all_slots(batch: Inputs) -> torch.Tensor:
    mask = batch["attention_mask"]
    return torch.arange(mask.numel(), device=mask.device)


def _try_out(package: "Package", module: Any, examples: Sequence[Inputs], target: Target) -> None:
    """Hold the package against the module. A second call shows any state that it lacks."""
    agree = functools.partial(outputs_agree, tolerance=TOLERANCES[target.variant.precision])
    for example in [*examples, examples[0]]:
        ours, theirs = (
            [each.double().numpy(force=True) for each in call_on_copy(side, example)]
            for side in (package, module)
        )
        if len(ours) != len(theirs) or not all(map(agree, ours, theirs)):
            raise Unavailable("its package gives other outputs than the model")


def _loader_source(arguments: tuple[Any, ...], packed: bool, target: Target) -> str:
    body = f'module = Package(HERE / "{PACKAGE_FILE}", *{arguments!r})\n'
    if target.device.type == "cpu":
        return torch_loader(target, body + CALL_MODULE, platform_of, Package)
    record = capture_packed.__name__ if packed else "capture"
    body += f"return per_shape(lambda each: {record}(module, buffers_like(each)), [tensors])"
    helpers = (*CAPTURE, buffers_like, *((slot_counts, capture_packed) if packed else ()))
    imports = "import bisect\nimport torch.nn.attention.varlen\n" if packed else ""
    return imports + torch_loader(target, body, platform_of, Package, *helpers)


def platform_of(device: str) -> str:
    """Name all that a package's machine code depends on."""
    hardware = f"a CPU with {torch.backends.cpu.get_cpu_capability()}"
    if device == "cuda":
        hardware += " and a GPU of compute capability {}.{}".format(
            *torch.cuda.get_device_capability()
        )
    return f"torch {'.'.join(torch.__version__.split('.')[:2])} on {hardware}"


class Package:
    """A loaded package. PyTorch's own Python loader would import the compiler, and may run it.

    Its machine code trusts its inputs, so this checks each one's type, fixed sizes and rank.
    """

    def __init__(
        self,
        file: Path,
        device: str,
        built_for: str,
        inputs: list[tuple[str, list[int], int]],
        max_size: int | None,
    ) -> None:
        if (here := platform_of(device)) != built_for:
            raise RuntimeError(
                f"{file.name} is built for {built_for}, and this is {here}; export it again here"
            )
        # Only a package that runs on the calling thread can be captured in a CUDA graph.
        self._loader = torch._C._aoti.AOTIModelPackageLoader(str(file), "model", True, 1, -1)
        self._inputs, self._max_size = inputs, max_size

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        free_sizes = set()
        for tensor, wanted in zip(tensors[-len(self._inputs) :], self._inputs, strict=True):
            kind, fixed, _ = wanted
            if (str(tensor.dtype), list(tensor.shape[: len(fixed)]), tensor.dim()) != wanted:
                raise ValueError(
                    f"this package takes {kind} of shape {fixed}, "
                    f"not {tensor.dtype} of shape {list(tensor.shape)}"
                )
            free_sizes.add(tensor.shape[len(fixed) :])
        if len(free_sizes) > 1:
            raise ValueError("this package takes inputs that all have the same length")
        if self._max_size and (size := max(free_sizes.pop())) > self._max_size:
            raise ValueError(f"this package takes a size of at most {self._max_size}, not {size}")
        return self._loader.run([each.contiguous() for each in tensors])
