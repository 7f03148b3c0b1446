"""The trace of a planned row's eager twin, from what its run has prepared, in a worker."""

import os
from dataclasses import replace

import psutil
import torch

from photofinish.estimation import absent_gpu, gpus, steps
from photofinish.estimation.sharding import on_one_rank
from photofinish.estimation.trace import Case, Hardware, Trace
from photofinish.generation.loading import load_model
from photofinish.generation.prepared import Cell as Generating
from photofinish.inference.prepared import Cell as Inferring
from photofinish.inference.workload import read_batch
from photofinish.results import MB
from photofinish.training.batches import DISTINCT_EXAMPLES
from photofinish.training.prepare import stored
from photofinish.training.prepared import Cell as Training
from photofinish.training.recipes import ESTIMATED, Recipe
from photofinish.user_files import set_import_path


def hardware_of(device: str) -> Hardware:
    if device == "cpu":
        return Hardware(kind="cpu", capacity_bytes=psutil.virtual_memory().total)
    found = torch.cuda.get_device_properties(device)
    return gpus.on_gpu((found.major, found.minor), found.total_memory / MB)


def inference(cell: Inferring, hardware: Hardware) -> Trace:
    absent_gpu.hide_gpus()
    set_import_path(cell.prepared.import_path)
    flat = torch.load(cell.prepared.module_file, weights_only=False, mmap=True)
    example = read_batch(cell.prepared.inputs, 0, min(cell.batch_size, DISTINCT_EXAMPLES))
    case = Case(recipe=Recipe(), batch_size=cell.batch_size, hardware=hardware)
    return steps.inference(flat.model, example, case)


def generation(cell: Generating, hardware: Hardware) -> Trace:
    absent_gpu.hide_gpus()
    os.chdir(cell.prepared.source.folder)
    source = replace(cell.prepared.source, random_weights=True)
    model = load_model(source, torch.float32, absent_gpu.META)
    recipe = Recipe(precision=ESTIMATED[cell.prepared.baselines[cell.device].precision])
    case = Case(recipe=recipe, batch_size=cell.batch_size, hardware=hardware)
    return steps.generation(model, cell.lengths, case)


def training(cell: Training, hardware: Hardware) -> Trace:
    absent_gpu.hide_gpus()
    case = Case(recipe=cell.recipe.alone, batch_size=cell.batch_size, hardware=hardware)
    trace = steps.training(*stored(cell.prepared, cell.recipe, absent_gpu.META), case)
    return replace(trace, blocks=on_one_rank(trace, cell.recipe.strategy, cell.recipe.processes))
