"""Eager PyTorch. FP32 is the baseline, so it is the model as given, with PyTorch's defaults."""

from dataclasses import replace
from pathlib import Path

import torch

from photofinish import Backend, Build, Decoding, Loaded, Target, Variant, register_backend
from photofinish.system.machine import has_native_bf16

from ._common.cuda import autotune
from ._common.loaders import CALL_MODULE, any_batch, module_loader
from ._torch.candidate import build_candidate, variant_for
from ._torch.modules import build_tuned, by_name, load_module, save_module

TUNED = {"tuned": True}
VARIANTS = tuple(
    replace(each, shapes="free")
    for each in (
        Variant(name="eager-fp32", precision="fp32", default_on=("cpu", "cuda")),
        Variant(name="eager-fp16", precision="fp16", default_on=("cuda",), options=TUNED),
        Variant(
            name="eager-bf16",
            precision="bf16",
            default_on=("cpu",) if has_native_bf16() else (),
            generates_on=("cuda",),
            options=TUNED,
        ),
    )
)


def build(build: Build, target: Target) -> Path:
    if "file" in target.variant.options:
        return build_candidate(build, target)
    if target.variant.options.get("tuned"):
        return build_tuned(build, target)
    return build.cached("module", lambda folder: save_module(folder, build.module(), {}))


def load(artifact: Path, target: Target) -> Loaded:
    module, facts = load_module(artifact, target)
    if target.variant.options.get("tuned") and target.device.type == "cuda":
        autotune(module, list(target.example.values()))
    return Loaded(function=by_name(module.forward, target), ran=facts | {"fuses": False})


def export(artifact: Path, target: Target, folder: Path) -> str:
    tuned = target.variant.options.get("tuned") and target.device.type == "cuda"
    body = "torch.backends.cudnn.benchmark = True\n" if tuned else ""
    short = "" if "file" in target.variant.options else any_batch(target)
    return short + module_loader(artifact, target, folder, body + CALL_MODULE)


def decoding(variant: Variant, device: torch.device) -> Decoding:
    return Decoding(loads=variant.precision, loop="generate")


register_backend(
    Backend(
        variants=VARIANTS,
        build=build,
        load=load,
        export=export,
        decoding=decoding,
        parallel_builds=True,
        runs_python=True,
        variant_for=variant_for,
    )
)
