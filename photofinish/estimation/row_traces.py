"""The trace of a planned row's eager twin, from what its run has prepared, in a worker."""

import os
from dataclasses import replace

import psutil
import torch

from photofinish.estimation import fake_gpu, gpus, steps
from photofinish.estimation.sharding import on_one_rank
from photofinish.estimation.trace import Case, Hardware, Trace
from photofinish.loading.language_models import load_model
from photofinish.loading.user_files import set_import_path
from photofinish.results.schema import MB
from photofinish.scenarios.generation.specs import RowSpec as Generating
from photofinish.scenarios.inference.specs import RowSpec as Inferring
from photofinish.scenarios.inference.workload import read_batch
from photofinish.scenarios.training.batches import DISTINCT_EXAMPLES
from photofinish.scenarios.training.prepare import stored
from photofinish.scenarios.training.recipes import ESTIMATED, Recipe
from photofinish.scenarios.training.specs import RowSpec as Training


def hardware_of(device: str) -> Hardware:
    if device == "cpu":
        return Hardware(kind="cpu", capacity_bytes=psutil.virtual_memory().total)
    found = torch.cuda.get_device_properties(device)
    return gpus.on_gpu((found.major, found.minor), found.total_memory / MB)


def inference(spec: Inferring, hardware: Hardware) -> Trace:
    fake_gpu.hide_gpus()
    set_import_path(spec.prepared.import_path)
    flat = torch.load(spec.prepared.module_file, weights_only=False, mmap=True)
    example = read_batch(spec.prepared.inputs, 0, min(spec.batch_size, DISTINCT_EXAMPLES))
    case = Case(recipe=Recipe(), batch_size=spec.batch_size, hardware=hardware)
    return steps.inference(flat.model, example, case)


def generation(spec: Generating, hardware: Hardware) -> Trace:
    fake_gpu.hide_gpus()
    os.chdir(spec.prepared.source.folder)
    source = replace(spec.prepared.source, random_weights=True)
    model = load_model(source, torch.float32, fake_gpu.META)
    recipe = Recipe(precision=ESTIMATED[spec.prepared.baselines[spec.device].precision])
    case = Case(recipe=recipe, batch_size=spec.batch_size, hardware=hardware)
    return steps.generation(model, spec.lengths, case)


def training(spec: Training, hardware: Hardware) -> Trace:
    fake_gpu.hide_gpus()
    case = Case(recipe=spec.recipe.alone, batch_size=spec.batch_size, hardware=hardware)
    trace = steps.training(*stored(spec.prepared, spec.recipe, fake_gpu.META), case)
    return replace(trace, blocks=on_one_rank(trace, spec.recipe.strategy, spec.recipe.processes))
