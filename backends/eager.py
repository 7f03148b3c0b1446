"""Eager PyTorch. FP32 is the baseline, so it is the model as given, with PyTorch's defaults."""

from pathlib import Path

import torch

from photofinish import Backend, Build, Decoding, Loaded, Target, Variant, register_backend

from ._common.cuda import autotune
from ._common.loaders import CALL_MODULE, module_loader
from ._torch.modules import build_tuned, by_name, load_module, save_module

VARIANTS = (
    Variant(name="eager-fp32", precision="fp32", default_on=("cpu", "cuda")),
    Variant(name="eager-fp16", precision="fp16", default_on=("cuda",), options={"tuned": True}),
    Variant(name="eager-bf16", precision="bf16", generates_on=("cuda",), options={"tuned": True}),
)


def build(build: Build, target: Target) -> Path:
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
    return module_loader(artifact, target, folder, body + CALL_MODULE)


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
    )
)
