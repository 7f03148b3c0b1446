"""Real training steps that a worker runs, to check estimates and distributed training."""

import contextlib
import functools
import itertools
import os

import torch
from torch import distributed, nn, profiler
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM

from photofinish.scenarios.training.batches import Data
from photofinish.scenarios.training.distributed import join
from photofinish.scenarios.training.recipes import Recipe
from photofinish.scenarios.training.step import Trainer
from photofinish.scenarios.training.training_setup import TrainingSetup


def peak_bytes(folder, batch_size, tokens, checkpointing, world_size=1):
    """Return the peak of the CPU's allocator during the second step of AdamW."""
    torch.set_num_threads(1)
    config = AutoConfig.from_pretrained(folder, use_cache=False)
    with profiler.profile(profile_memory=True) as watched:
        model = AutoModelForCausalLM.from_config(config).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        if world_size > 1:
            distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
            mesh = distributed.init_device_mesh("cpu", (world_size,))
            for part in (*model.model.layers, model):
                fully_shard(part, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        ids = torch.ones(batch_size, tokens, dtype=torch.int64)
        for name in ("first", "second"):
            with profiler.record_function(name):
                model(input_ids=ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    events = sorted(watched.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    held = list(itertools.accumulate(each.nbytes() for each in events))
    return max(held[[each.name() for each in events].index("second") :])


def allocated_on_gpu(sizes):
    held = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
    return torch.cuda.memory_allocated(held[0].device), torch.cuda.memory_reserved()


def weights_after_steps(strategy, rank, world_size, store):
    """Train three steps, with an equal part of each batch on each rank. One layer is unused."""
    cpu, draws = torch.device("cpu"), torch.Generator().manual_seed(0)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    module = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2)))
    module[0][1].unused = nn.Linear(2, 2)
    whole = torch.randn(3, 2, 8, 5, generator=draws)
    batches = iter([({"input": x}, y) for x, y in whole.chunk(world_size, 2)[rank]])
    setup = TrainingSetup(
        data=Data(whole[0, 0], lambda rows: ({"input": torch.stack(rows)}, torch.stack(rows))),
        loss=nn.MSELoss(),
        optimizer=functools.partial(torch.optim.SGD, lr=0.5, momentum=0.9),
        facts={},
    )
    if strategy:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        join(cpu, torch.distributed.FileStore(store), rank, world_size)
    trainer = Trainer(module, setup, Recipe(strategy=strategy, processes=world_size), cpu)
    for _ in range(3):
        trainer.step(batches, contextlib.nullcontext)
    gathered = (each.full_tensor() if strategy == "fsdp" else each for each in module.parameters())
    return [each.detach().numpy() for each in gathered]
