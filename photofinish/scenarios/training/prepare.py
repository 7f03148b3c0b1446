"""Builds a model and its training setup, and stores them. This happens once, in a worker."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from photofinish.errors import InputError
from photofinish.loading import modules, pickling
from photofinish.loading.builder import built, language_model, with_shape
from photofinish.loading.hub import fetching
from photofinish.loading.language_models import (
    DTYPES,
    load_as_stored,
    load_config,
    load_model,
    source_of,
    type_name,
    weights_id,
)
from photofinish.loading.language_source import Source
from photofinish.loading.user_files import set_import_path
from photofinish.processes import torchrun
from photofinish.request import Request
from photofinish.scenarios.scenario import Preparation
from photofinish.scenarios.training import training_setup
from photofinish.scenarios.training.precision import placed
from photofinish.scenarios.training.recipes import Recipe, recipes_for
from photofinish.scenarios.training.specs import DevicePlan, Prepared
from photofinish.scenarios.training.training_setup import TrainingSetup
from photofinish.storage import cache
from photofinish.system import compiler
from photofinish.system.machine import cpu_flags, missing_device

MAX_CPU_PROCESSES = 64
NOT_FOR_LANGUAGE = (
    *("text_column", "label_column", "label_map", "input_shape", "inputs", "outputs"),
    *("mean", "std", "crop_share", "weights", "image_size"),
)


def prepare(preparation: Preparation) -> Prepared:
    name, request, folder = preparation.name, preparation.request, preparation.folder
    language, devices = language_model(name, request), preparation.devices
    imported_before, fixed_batch_size = set(sys.modules), None
    module_file, setup_file = folder / "module.pt", folder / "setup.pt"
    source = source_of(language, request) if language else None
    if source:
        module, setup = language_setup(name, source, request)
        params: dict[str, Any] = {
            "weights": weights_id(source, module),
            "checkpoint": source.model.checkpoint,
        }
        random_weights = source.random_weights
    else:
        model, examples = built(name, with_shape(request))
        module, setup = (
            model.module,
            training_setup.for_model(name, model, examples, request, folder),
        )
        pickling.save(module, module_file)
        code = modules.code_hash(module, set(sys.modules) - imported_before)
        params = {
            "weights": modules.weights_hash(module),
            "code": code,
            "checkpoint": model.checkpoint,
        }
        random_weights, fixed_batch_size = model.random_weights, model.batch_size
    training_setup.check_learns(name, module)
    pickling.save(setup, setup_file)
    first, _ = setup.data.first(2)
    convolutional = sum(isinstance(each, nn.Conv2d) for each in module.modules()) > 1
    return Prepared(
        name=name,
        source=source,
        module_file=module_file,
        setup_file=setup_file,
        import_path=sys.path,
        folder=str(Path.cwd()),
        device_plans={device: _plan_device(device, request, convolutional) for device in devices},
        convolutional=convolutional,
        params=params
        | setup.facts
        | {
            "data": cache.digest([each.flatten()[:4096].tolist() for each in first.values()]),
            "random_weights": random_weights,
            "parameters": sum(each.numel() for each in module.parameters()),
        },
        notes=list(setup.notes),
        example_bytes=sum(each[0].nbytes for each in first.values()),
        fixed_batch_size=fixed_batch_size,
    )


def check_language_flags(name: str, request: Request) -> None:
    if flags := request.flags_among(NOT_FOR_LANGUAGE):
        raise InputError(f"{name} is a language model, so leave out {', '.join(flags)}")


def language_setup(name: str, source: Source, request: Request) -> tuple[nn.Module, TrainingSetup]:
    """Loads a language model and its setup. With random weights it is on the meta device."""
    check_language_flags(name, request)
    with fetching(source.model.checkpoint):
        setup = training_setup.for_language(
            name, source, load_config(source, offline=False), request
        )
        module = load_as_stored(source)
    if module.dtype != torch.float32:
        note = f"{name} is stored in {type_name(module.dtype)}, and its baseline trains in FP32."
        setup = replace(setup, notes=[*setup.notes, note])
    return _learning(module.float()), setup


def stored(
    prepared: Prepared, recipe: Recipe, device: torch.device
) -> tuple[nn.Module, TrainingSetup]:
    """Loads the module and its setup in a later worker. For the meta device no weight is read."""
    os.chdir(prepared.folder)
    set_import_path(prepared.import_path)
    setup = torch.load(prepared.setup_file, weights_only=False)
    if source := prepared.source:
        source = replace(source, random_weights=source.random_weights or device.type == "meta")
        return _learning(load_model(source, DTYPES[recipe.weights], device)), setup
    module = torch.load(prepared.module_file, weights_only=False, mmap=device.type == "meta")
    if device.type != "meta":
        module._apply(lambda tensor: placed(tensor, recipe).to(device))
    return module, setup


def _learning(model: Any) -> nn.Module:
    model.config.use_cache = False
    return model.requires_grad_(True)


def _plan_device(device: str, request: Request, convolutional: bool) -> DevicePlan:
    on_gpu = device != "cpu"
    lacks = {
        "": missing_device(device),
        "compile": compiler.why_unavailable("cuda" if on_gpu else "cpu"),
    }
    narrow = "bf16" if {"avx512_bf16", "amx_bf16", "bf16"} & set(cpu_flags()) else None
    if not on_gpu:
        lacks |= {"tf32": "TF32 exists only on a GPU", "graphs": "CUDA graphs need a GPU"}
    elif lacks[""] or torch.cuda.get_device_capability(device) >= (8, 0):
        narrow = "bf16"
    else:
        too_old = "it needs a GPU of compute capability 8.0 or more"
        lacks, narrow = lacks | dict.fromkeys(("tf32", "bf16", "pure-bf16"), too_old), "fp16"
    gpus = on_gpu and torch.cuda.device_count() - (torch.device(device).index or 0)
    return DevicePlan(
        recipes=recipes_for(request, on_gpu, convolutional),
        lacks={what: why for what, why in lacks.items() if why},
        narrow=narrow,
        max_processes=torchrun.world_size() or (gpus if on_gpu else MAX_CPU_PROCESSES),
    )
