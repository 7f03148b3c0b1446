"""A run's first steps, in a worker: check the request, and send each model to its scenario."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from photofinish import registry
from photofinish.errors import InputError
from photofinish.loading import sources
from photofinish.loading.builder import language_model
from photofinish.request import MADE_UP, Request
from photofinish.results.schema import LENGTHS, Machine
from photofinish.runs.scenarios import Prepared
from photofinish.scenarios.copyout import prepare as copyout
from photofinish.scenarios.copyout.layouts import methods_for
from photofinish.scenarios.generation import prepare as generation
from photofinish.scenarios.inference import prepare as inference
from photofinish.scenarios.training import prepare as training
from photofinish.scenarios.training import recipes
from photofinish.system.machine import describe, missing_device


def check(request: Request) -> tuple[list[str], list[str], Machine]:
    """Refuses unknown names before anything is measured; gives the models, devices and machine."""
    os.chdir(request.folder or ".")
    unlisted = request.live or (request.copyout and request.models == (MADE_UP,))
    names = [name if unlisted else registry.find_model(name)[0] for name in request.models]
    if request.copyout:
        methods_for(request)
    elif request.train:
        recipes.named(request.backends or ())
    else:
        registry.select_variants(request.backends or ())
    for data in filter(None, (request.data, request.calibration_data)):
        sources.check_exists(data)
    devices = list(dict.fromkeys(_resolve(device) for device in request.devices))
    gpu = next((device for device in devices if device != "cpu"), None)
    return list(dict.fromkeys(names)), devices, describe(gpu)


def prepare(
    name: str,
    request: Request,
    devices: Sequence[str],
    machine: Machine,
    folder: Path,
    for_export: bool,
) -> Prepared:
    os.chdir(request.folder or ".")
    if request.copyout:
        return copyout.prepare(name, request, devices)
    model = language_model(name, request)
    if request.train:
        return training.prepare(name, model, request, devices, folder)
    if model:
        torch.set_num_threads(request.threads or machine.cores or 1)
        return generation.prepare(name, model, request, devices, folder)
    others = (registry.find_model(each)[1] for each in request.models if each != name)
    mixed = len(request.models) > 1 and any(entry.language for entry in others)
    flags = [] if mixed else request.flags_among([*LENGTHS, "baseline"])
    if request.generate or flags:
        cure = "use `photofinish run`" if request.generate else f"leave out {', '.join(flags)}"
        raise InputError(
            f"{name} does not generate text, as a causal or encoder-decoder model of Transformers "
            f"does by its Hub id or folder; {cure}"
        )
    torch.set_num_threads(machine.cores or 1)
    return inference.prepare(name, request, devices, machine, folder, for_export)


def _resolve(device: str) -> str:
    if device == "auto":
        return "cpu" if missing_device("cuda") else "cuda"
    return re.sub(":0+$", "", device)
