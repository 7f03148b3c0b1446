"""Eager kernels replayed from a CUDA graph, which takes away the cost of launching them."""

from pathlib import Path

import torch

from photofinish import Backend, Decoding, Loaded, Target, Variant, register_backend

from ._common.cuda import replayed
from ._torch.graphed import graphed, graphed_loader
from ._torch.modules import build_tuned, load_module

GPU = ("cuda",)
VARIANTS = (
    Variant(name="cudagraph-fp16", precision="fp16", devices=GPU, default_on=GPU, shapes="buckets"),
    Variant(
        name="cudagraph-bf16", precision="bf16", devices=GPU, generates_on=GPU, shapes="buckets"
    ),
)


def load(artifact: Path, target: Target) -> Loaded:
    tuned, facts = load_module(artifact, target)
    graph = graphed(tuned, target.buckets or [target.example], facts.get("packed", False))
    return Loaded(function=graph, ran=facts | {"cuda_graph": True, "fuses": False})


def decoding(variant: Variant, device: torch.device) -> Decoding:
    return Decoding(loads=variant.precision, replay=replayed, ran=lambda: {"cuda_graph": True})


register_backend(
    Backend(
        variants=VARIANTS,
        build=build_tuned,
        load=load,
        export=graphed_loader,
        decoding=decoding,
        parallel_builds=True,
    )
)
