"""TorchScript: traced at the row's batch size and on its device, then frozen."""

from pathlib import Path

import torch

from photofinish import Backend, Build, Loaded, Target, Variant, register_backend
from photofinish.loading.state import kept_state

from ._common.artifacts import read_facts, write_facts
from ._common.cuda import autotune
from ._common.loaders import CALL_MODULE, copy_files, torch_loader
from ._torch.modules import build_tuned, by_name, load_module

VARIANTS = (
    Variant(name="torchscript-fp32", precision="fp32", default_on=("cpu",), shapes="free"),
    Variant(name="torchscript-fp16", precision="fp16", default_on=("cuda",), shapes="free"),
)


def build(build: Build, target: Target) -> Path:
    tuned = build_tuned(build, target)

    def make(folder: Path) -> None:
        module, facts = load_module(tuned, target)
        # The row's own check covers every example; the tracer's would run this one twice more.
        with kept_state(module):
            traced = torch.jit.trace(module, tuple(target.example.values()), check_trace=False)
        torch.jit.save(torch.jit.freeze(traced), folder / "model.pt")
        write_facts(folder, facts | {"frozen": True})

    return build.cached("torchscript", make, of=tuned.name, on=target.device, at=target.batch_size)


def load(artifact: Path, target: Target) -> Loaded:
    module = torch.jit.load(artifact / "model.pt")
    if target.device.type == "cuda":
        autotune(module, list(target.example.values()))
    return Loaded(function=by_name(module.forward, target), ran=read_facts(artifact))


def export(artifact: Path, target: Target, folder: Path) -> str:
    copy_files(artifact, folder, "model.pt")
    body = "torch.backends.cudnn.benchmark = True\n" if target.device.type == "cuda" else ""
    body += 'module = torch.jit.load(HERE / "model.pt", map_location=DEVICE)\n'
    return torch_loader(target, body + CALL_MODULE)


register_backend(
    Backend(variants=VARIANTS, build=build, load=load, export=export, parallel_builds=True)
)
