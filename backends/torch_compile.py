"""torch.compile with frozen weights and static shapes; on a GPU, replayed from a CUDA graph."""

import functools
import sys
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config

from photofinish import (
    Backend,
    Build,
    Decoding,
    Loaded,
    Target,
    Unavailable,
    Variant,
    register_backend,
)
from photofinish.errors import ExportWarning, is_out_of_memory, one_line
from photofinish.interfaces import Function
from photofinish.loading.modules import conv1d_class
from photofinish.processes.heap import forget_host_peak
from photofinish.system import compiler

from ._common.artifacts import read_facts
from ._common.cuda import replayed
from ._common.loaders import CALL_MODULE, module_loader, source_of
from ._quant.scaled_linear import avoid_fused_encoder, build_scaled
from ._quant.weight_only import to_weight_only
from ._torch.blocks import compile_block
from ._torch.graphed import graphed, graphed_loader
from ._torch.modules import build_tuned, by_name, is_mostly, load_module
from ._torch.packages import PACKAGE_FILE, package_loader


def _mostly_linear(module: torch.nn.Module) -> bool:
    return is_mostly(module, (torch.nn.Linear, *conv1d_class()))


_VARIANTS = (
    Variant(name="compile-fp32", precision="fp32"),
    Variant(name="compile-fp16", precision="fp16", default_on=("cuda",)),
    Variant(name="compile-bf16", precision="bf16", generates_on=("cuda",)),
    Variant(
        name="compile-int8",
        precision="int8",
        devices=("cuda",),
        generates_on=("cuda",),
        calibrates=lambda _: True,
    ),
    Variant(
        name="compile-fp8",
        precision="fp8",
        devices=("cuda",),
        default_on=("cuda",),
        suits=_mostly_linear,
        calibrates=lambda _: True,
    ),
    Variant(name="compile-int4", precision="int4", devices=("cuda",), only_generates=True),
)
VARIANTS = tuple(replace(each, shapes="buckets") for each in _VARIANTS)
MIN_CAPABILITY = {"int8": (8, 0), "fp8": (8, 9), "int4": (8, 0)}


def preload(name: str) -> None:
    compiler.preload()
    compiler.hash_own_sources()


def unavailable(variant: Variant, device: str) -> str | None:
    gpus = range(torch.cuda.device_count() if variant.precision in MIN_CAPABILITY else 0)
    if (reasons := [_too_old(variant, gpu) for gpu in gpus]) and all(reasons):
        return reasons[0]
    return compiler.why_unavailable(device)


def _too_old(variant: Variant, gpu: int) -> str | None:
    minimum, found = MIN_CAPABILITY[variant.precision], torch.cuda.get_device_capability(gpu)
    if found >= minimum:
        return None
    needed = f"{variant.precision.upper()} products need compute capability"
    return "{} {}.{}, and this GPU has {}.{}".format(needed, *minimum, *found)


def build(build: Build, target: Target) -> Path:
    """Compile the module once to fill Inductor's own cache, and return the uncompiled module."""
    eight_bit = target.variant.precision in MIN_CAPABILITY
    if eight_bit and (reason := _too_old(target.variant, target.device.index)):
        raise Unavailable(reason)
    tuned = build_scaled(build, target) if eight_bit else build_tuned(build, target)
    fill = torch.inference_mode()(lambda folder: _compile(tuned, target))
    shapes = [next(iter(each.values())).shape for each in target.buckets or [target.example]]
    build.cached("compiled", fill, of=tuned.name, on=target.device, at=shapes)
    return tuned


def load(artifact: Path, target: Target) -> Loaded:
    # A pool of compiler processes would still be starting up while the row is timed.
    config.compile_threads = 1
    loaded = _compile(artifact, target)
    # Memory that the compiler took and freed must not count as the model's.
    forget_host_peak()
    return loaded


def _settings(target: Target) -> dict[str, Any]:
    """Return the settings of Inductor that a row and its package share."""
    precision = target.variant.precision
    on_tensor_cores = target.device.type == "cuda" and precision != "fp32"
    if on_tensor_cores and (precision != "bf16" or torch.cuda.is_bf16_supported(False)):
        from ._torch.convolutions import FasterConvolutions

        return {"freezing": True, "joint_custom_post_pass": FasterConvolutions()}
    return {"freezing": True}


def _load_tuned(artifact: Path, target: Target) -> tuple[Any, dict[str, Any]]:
    if target.variant.precision in MIN_CAPABILITY:
        avoid_fused_encoder()
    return load_module(artifact, target)


def _compile(artifact: Path, target: Target) -> Loaded:
    for name, value in (settings := _settings(target)).items():
        setattr(config, name, value)
    # Each further bucket is compiled from the module's own weights.
    config.freezing_discard_parameters = len(target.buckets) < 2
    tuned, facts = _load_tuned(artifact, target)
    on_gpu = target.device.type == "cuda"
    function: Function
    if on_gpu:
        packed = facts.get("packed", False)
        # A packed encoder is compiled once, with free sizes.
        wrap = functools.partial(torch.compile, dynamic=None if packed else False)
        function = graphed(tuned, target.buckets or [target.example], packed, wrap)
    else:
        function = by_name(torch.compile(tuned, dynamic=False), target)
        for example in target.buckets or [target.example]:
            function({name: tensor.clone() for name, tensor in example.items()})
    ran: dict[str, Any] = {"frozen": True, **compiler.captured_graphs(), "cuda_graph": on_gpu}
    if (rewrites := settings.get("joint_custom_post_pass")) and rewrites.counts:
        ran["convolutions"] = dict(rewrites.counts)
    return Loaded(function=function, ran=facts | ran)


def decoding(variant: Variant, device: torch.device) -> Decoding:
    """Compile block by block, so that blocks of one kind share code.

    In 8 or 4 bits, only the weights are quantized. On a GPU, 16-bit layers get our kernels too.
    """
    on_gpu, precision = device.type == "cuda", variant.precision
    quantizes = precision in MIN_CAPABILITY
    has_kernels = (
        on_gpu
        and precision != "fp32"
        and torch.cuda.get_device_capability(device) >= MIN_CAPABILITY["int8"]
    )
    counts: Counter[str] = Counter()

    def ran() -> dict[str, Any]:
        quantization = {"quantization": "weights only", "rounding": counts} if quantizes else {}
        return {**compiler.captured_graphs(), "cuda_graph": on_gpu, **quantization}

    convert = functools.partial(to_weight_only, precision=precision, counts=counts)
    return Decoding(
        loads="bf16" if quantizes else precision,
        convert=convert if quantizes or has_kernels else None,
        compile=compile_block,
        replay=replayed if on_gpu else None,
        ran=ran,
    )


def export(artifact: Path, target: Target, folder: Path) -> str:
    """Package the compiled model, or else store it as a pickle and say why."""
    tuned, facts = _load_tuned(artifact, target)
    try:
        return package_loader(tuned, facts.get("packed", False), target, folder, _settings(target))
    except Exception as error:
        if is_out_of_memory(error) or (isinstance(error, OSError) and error.errno):
            raise
        (folder / PACKAGE_FILE).unlink(missing_ok=True)
        cause = str(error) if isinstance(error, Unavailable) else one_line(error, 200)
        warnings.warn(
            f"The model cannot be compiled ahead of time ({cause}), so the export is a pickle that "
            "needs a compiler, and compiles whenever it is loaded.",
            ExportWarning,
            stacklevel=1,
        )
    return _compiling_loader(artifact, target, folder)


def _compiling_loader(artifact: Path, target: Target, folder: Path) -> str:
    lines, pasted = ["from torch._inductor import config", "", "config.freezing = True"], ""
    lines += [f"config.freezing_discard_parameters = {not target.buckets}"]
    if target.variant.precision in MIN_CAPABILITY:
        lines += ["torch.backends.mha.set_fastpath_enabled(False)"]
    if target.device.type == "cpu":
        lines += ["module = torch.compile(module, dynamic=False)", CALL_MODULE]
        return module_loader(artifact, target, folder, "\n".join(lines))
    if rewrites := _settings(target).get("joint_custom_post_pass"):
        lines += ["config.joint_custom_post_pass = FasterConvolutions()"]
        pasted = source_of(sys.modules[rewrites.__module__])
    dynamic = None if read_facts(artifact).get("packed") else False
    wrap = f"torch.compile(dynamic={dynamic})"
    return graphed_loader(artifact, target, folder, "\n".join(lines), wrap) + pasted


register_backend(
    Backend(
        variants=VARIANTS,
        build=build,
        load=load,
        unavailable=unavailable,
        export=export,
        decoding=decoding,
        parallel_builds=True,
    )
)
