"""Plain PyTorch on real tensors, for a worker to run: what the estimates are held against."""

import itertools

import torch
from torch import distributed, profiler
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM


def peak_bytes(folder, batch_size, tokens, checkpointing, world_size=1):
    """The most that the CPU's allocator has handed out during a second step of AdamW."""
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
