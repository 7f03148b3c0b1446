"""Calibration of a PyTorch module's layers, for the backends that do not start from ONNX."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from photofinish import Build, Unavailable
from photofinish.interfaces import Inputs

from .._common.artifacts import call_on_copy
from . import calibration
from .settings import Quantizer, Setting, choose
from .trials import Reference, Trial

DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
MAX_MAGNITUDE = {"int8": 127.0, "fp8": 448.0}
# A layer that multiplies less than this share of the costliest gains nothing, and adds error.
MIN_WORK_SHARE = 0.02


@dataclass(frozen=True)
class Group:
    """Layers that read the same input, such as Q, K and V, and that input's clipping limit."""

    layers: list[str]
    limit: float


def calibrate(
    build: Build, module: nn.Module, precision: str, fits: Callable[[nn.Module], bool]
) -> tuple[list[Group], dict[str, Any]]:
    """Choose the layers to quantize among those that `fits` accepts, and return them with facts.

    `module` is FP32, on any device.
    """
    device = next(module.parameters(), torch.empty(0)).device
    batches = [
        {name: tensor.to(device) for name, tensor in batch.items()}
        for batch in build.calibration(calibration.BATCH_SIZE)
    ]
    layers = {name: layer for name, layer in module.named_modules() if fits(layer)}
    groups, work = _groups(module, layers, batches[0])
    if not groups:
        raise Unavailable(f"the model has no layer that this runtime runs in {precision.upper()}")
    first_layers = {name: layers[name] for name in groups}
    observed = calibration.observe(
        lambda: (seen for batch in batches for seen in _inputs(module, first_layers, batch))
    )

    def floating(setting: Setting) -> list[str]:
        return [name for name in groups if name in setting.float_tensors | setting.float_layers]

    def chosen(setting: Setting) -> list[Group]:
        kept = (name for name in groups if name not in floating(setting))
        return [Group(groups[name], observed[name].limit(setting.method)) for name in kept]

    def first_output(batch: Inputs) -> np.ndarray:
        return call_on_copy(module, batch)[0].float().cpu().numpy()

    searches = build.max_calibration_error is not None
    outputs = list(map(first_output, batches))
    reference = Reference(batches=batches, outputs=outputs, skips_padding=searches)

    def run(setting: Setting, count: int | None) -> Trial:
        with _rounding(layers, chosen(setting), precision):
            return reference.trial(first_output, floating(setting), count)

    # FP8 is as precise for small values as for large ones, so clipping could only add error.
    methods = build.calibration_methods if precision == "int8" else ["min-max"]
    needs = [frozenset([name]) for name in observed]
    quantizer = Quantizer(inputs=observed, needs=needs, work=work, run=run)
    setting, facts = choose(build, quantizer, methods)
    if searches:
        names = (name for first in floating(setting) for name in groups[first])
        facts["float_layers"] = [
            name.removeprefix("module.").removeprefix("model.") for name in names
        ]
    return chosen(setting), facts


def to_8_bits(scaled: torch.Tensor, precision: str) -> torch.Tensor:
    # A cast to FP8 rounds, but not every version of PyTorch clips: some give NaN.
    clipped = scaled.clamp(-MAX_MAGNITUDE[precision], MAX_MAGNITUDE[precision])
    return (clipped.round() if precision == "int8" else clipped).to(DTYPES[precision])


def weight_scale(weight: torch.Tensor, precision: str) -> torch.Tensor:
    """Return a weight's scale, per output channel for INT8.

    FP8 needs only one, which its product applies for free.
    """
    others = list(range(1 if precision == "int8" else 0, weight.dim()))
    return weight.abs().amax(others, keepdim=True).clamp(min=1e-12) / MAX_MAGNITUDE[precision]


def _groups(
    module: nn.Module, layers: Mapping[str, Any], batch: Inputs
) -> tuple[dict[str, list[str]], dict[str, float]]:
    """Group the layers that run and are worth quantizing by their input, under each first name.

    Also return each group's multiply-adds for an example.
    """
    read: dict[str, list[torch.Tensor]] = defaultdict(list)
    work: dict[str, float] = defaultdict(float)

    def record(name: str, tensor: torch.Tensor, output: torch.Tensor) -> None:
        read[name].append(tensor)
        work[name] += output.numel() * layers[name].weight[0].numel()

    _run_with_hook(module, layers, batch, record)
    by_input = defaultdict(list)
    for name, tensors in read.items():
        if work[name] >= MIN_WORK_SHARE * max(work.values()):
            by_input[tuple(map(id, tensors))].append(name)
    groups, size = {names[0]: names for names in by_input.values()}, len(next(iter(batch.values())))
    return groups, {first: sum(work[n] for n in names) / size for first, names in groups.items()}


def _inputs(
    module: nn.Module, layers: Mapping[str, nn.Module], batch: Inputs
) -> list[tuple[str, torch.Tensor]]:
    seen: list[tuple[str, torch.Tensor]] = []
    _run_with_hook(
        module, layers, batch, lambda name, tensor, _: seen.append((name, tensor.clone()))
    )
    return seen


def _run_with_hook(
    module: nn.Module,
    layers: Mapping[str, nn.Module],
    batch: Inputs,
    record: Callable[[str, torch.Tensor, torch.Tensor], None],
) -> None:
    names = {layer: name for name, layer in layers.items()}

    def hook(layer: nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> None:
        record(names[layer], args[0] if args else kwargs["input"], output)

    with contextlib.ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        call_on_copy(module, batch)


@contextlib.contextmanager
def _rounding(layers: Mapping[str, Any], groups: Sequence[Group], precision: str) -> Iterator[None]:
    """Within this block, round the groups' inputs and weights to what 8 bits can hold."""

    def rounded(tensor: torch.Tensor, scale: Any) -> torch.Tensor:
        return to_8_bits(tensor / scale, precision).float() * scale

    def hook_for(scale: float) -> Callable[..., Any]:
        return lambda _, args, kwargs: ((rounded(args[0] if args else kwargs["input"], scale),), {})

    with contextlib.ExitStack() as undo:
        for group in groups:
            hook = hook_for(group.limit / MAX_MAGNITUDE[precision])
            for layer in (layers[name] for name in group.layers):
                undo.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
                undo.callback(setattr, layer, "weight", weight := layer.weight)
                layer.weight = nn.Parameter(rounded(weight, weight_scale(weight, precision)), False)
        yield
