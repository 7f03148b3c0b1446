"""A plain hand-tuned GPU script. Only the model and the inputs come from photofinish."""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch

from benchmarks.fused_resnet import fused_resnet
from photofinish.datasets import samples
from photofinish.loading.builder import build_model
from photofinish.request import Request

Batch = dict[str, torch.Tensor]


def model_and_inputs(
    name: str, batch_size: int, device: str
) -> tuple[torch.nn.Module, list[Batch]]:
    model, _ = build_model(name, Request(models=(name,), random_weights=True))
    items = itertools.cycle(samples.examples(model.task, 128, seed=0).items)
    batches = [model.preprocess(list(itertools.islice(items, batch_size))) for _ in range(4)]
    return model.module.to(device), [{k: v.to(device) for k, v in b.items()} for b in batches]


def measure(name: str, batch_size: int, way: str) -> list[float]:
    """Return each round's median in ms. `way` is `eager`, `graph` or `compile`.

    A ResNet also takes `fused` and `stem`, the two forms in `fused_resnet.py`.
    """
    module, batches = model_and_inputs(name, batch_size, "cuda")
    with tempfile.TemporaryDirectory() as own_cache, torch.inference_mode():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = own_cache
        if way == "eager":
            return timed_rounds(lambda batch: module(**batch), batches)
        torch.backends.cudnn.benchmark = True
        module = module.half().to(memory_format=torch.channels_last)
        if way == "compile":
            torch._inductor.config.freezing = True
            module = torch.compile(module, dynamic=False)
        if way in ("fused", "stem"):
            forward = fused_resnet(name, unshuffles=way == "stem")
            module = lambda **batch: forward(*batch.values())  # noqa: E731
        static = {
            key: each.half().to(memory_format=torch.channels_last) if each.dim() == 4 else each + 0
            for key, each in batches[0].items()
        }
        return timed_rounds(graphed(module, static), batches)


def graphed(module: Callable[..., object], static: Batch) -> Callable[[Batch], object]:
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            module(**static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = module(**static)

    def replay(batch: Batch) -> object:
        for name, each in batch.items():
            static[name].copy_(each)
        graph.replay()
        return output

    return replay


def timed_rounds(call: Callable[[Batch], object], batches: list[Batch]) -> list[float]:
    """Time eleven rounds of 0.1 s, and drop the first two as a warm-up."""
    rotation = itertools.cycle(batches)
    medians = []
    for _ in range(11):
        times_ms: list[float] = []
        while sum(times_ms) < 100:
            batch = next(rotation)
            start = time.perf_counter()
            call(batch)
            torch.cuda.synchronize()
            times_ms.append((time.perf_counter() - start) * 1e3)
        medians.append(statistics.median(times_ms))
    return medians[2:]
