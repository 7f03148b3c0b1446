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
from photofinish.scenarios.generation.specs import Cell as Generating
from photofinish.scenarios.inference.specs import Cell as Inferring
from photofinish.scenarios.inference.workload import read_batch
from photofinish.scenarios.training.batches import DISTINCT_EXAMPLES
from photofinish.scenarios.training.prepare import stored
from photofinish.scenarios.training.recipes import ESTIMATED, Recipe
from photofinish.scenarios.training.specs import Cell as Training


def hardware_of(device: str) -> Hardware:
    if device == "cpu":
        return Hardware(kind="cpu", capacity_bytes=psutil.virtual_memory().total)
    found = torch.cuda.get_device_properties(device)
    return gpus.on_gpu((found.major, found.minor), found.total_memory / MB)


def inference(cell: Inferring, hardware: Hardware) -> Trace:
    fake_gpu.hide_gpus()
    set_import_path(cell.prepared.import_path)
    flat = torch.load(cell.prepared.module_file, weights_only=False, mmap=True)
    example = read_batch(cell.prepared.inputs, 0, min(cell.batch_size, DISTINCT_EXAMPLES))
    case = Case(recipe=Recipe(), batch_size=cell.batch_size, hardware=hardware)
    return steps.inference(flat.model, example, case)


def generation(cell: Generating, hardware: Hardware) -> Trace:
    fake_gpu.hide_gpus()
    os.chdir(cell.prepared.source.folder)
    source = replace(cell.prepared.source, random_weights=True)
    model = load_model(source, torch.float32, fake_gpu.META)
    recipe = Recipe(precision=ESTIMATED[cell.prepared.baselines[cell.device].precision])
    case = Case(recipe=recipe, batch_size=cell.batch_size, hardware=hardware)
    return steps.generation(model, cell.lengths, case)


def training(cell: Training, hardware: Hardware) -> Trace:
    fake_gpu.hide_gpus()
    case = Case(recipe=cell.recipe.alone, batch_size=cell.batch_size, hardware=hardware)
    trace = steps.training(*stored(cell.prepared, cell.recipe, fake_gpu.META), case)
    return replace(trace, blocks=on_one_rank(trace, cell.recipe.strategy, cell.recipe.processes))
