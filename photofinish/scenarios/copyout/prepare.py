"""Finds a request's layouts, and which methods its devices can run. This runs in a worker."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from photofinish.errors import InputError
from photofinish.loading.blocks import repeated_blocks
from photofinish.loading.builder import built, language_model
from photofinish.loading.graph_models import check_has_layers
from photofinish.loading.hub import fetching
from photofinish.loading.language_models import load_model, source_of
from photofinish.request import MADE_UP, Request
from photofinish.scenarios.copyout import layouts
from photofinish.scenarios.copyout.plan import Prepared
from photofinish.system import compiler
from photofinish.system.machine import missing_device


def prepare(name: str, request: Request, devices: Sequence[str]) -> Prepared:
    methods = layouts.methods_for(request)
    own = name != MADE_UP and layouts.of_blocks(_blocks(name, request), request)
    return Prepared(
        name=name,
        layouts={device: own or layouts.made_up(request, device) for device in devices},
        methods=methods,
        lacks={(device, each): _lack(device, each) for device in devices for each in methods},
    )


def _blocks(name: str, request: Request) -> dict[str, list[tuple[int, ...]]]:
    """Gives the shapes of each distinct repeated block, or of the whole model if it has none."""
    layouts.check_leaves_shapes_to(name, request)
    request = replace(request, random_weights=True)
    if language := language_model(name, request):
        with fetching(language.checkpoint):
            source = source_of(language, request)
            module = load_model(source, torch.float32, torch.device("meta"), offline=False)
    else:
        module = built(name, request, weightless=True)[0].module
        check_has_layers(name, module)
    firsts: dict[tuple[tuple[int, ...], ...], str] = {}
    for title, block in (repeated_blocks(module) or {"whole model": module}).items():
        shapes = tuple(tuple(each.shape) for each in block.parameters() if each.numel())
        firsts.setdefault(shapes, title)
    if not any(firsts):
        raise InputError(f"{name} has no parameters to gather; give another model")
    return {title: list(shapes) for shapes, title in firsts.items() if shapes}


def _lack(device: str, method: str) -> str | None:
    if (absent := missing_device(device)) or method != "triton":
        return absent
    if device == "cpu":
        return "it runs on cuda only"
    reason = compiler.why_unavailable("cuda")
    return reason and reason.replace("torch.compile", "the kernel")
