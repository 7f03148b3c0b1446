"""Hold the best row of each built-in denoiser against a plain compiled script, with random weights.

The row may be at most 5% slower, and the estimate of eager's memory at most 3% from the measured.
"""

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import finish, measured
from photofinish.processes.remote import Call
from photofinish.report.text import figure
from photofinish.request import Request
from photofinish.results.schema import MB
from photofinish.runs.server import start_server

MODELS = ("sd15", "dit")
# Classifier-free guidance makes a batch of two for one image.
BATCH_SIZE = 2
MAX_RATIO, MAX_MEMORY_ERROR = 1.05, 0.03


@functools.cache
def script(name: str) -> Callable[[], list[float]]:
    """Compile Diffusers' own network into a CUDA graph, and return a function that times it."""
    import diffusers
    import torch

    from benchmarks.plain_gpu import graphed, timed_rounds

    torch.backends.cudnn.benchmark = torch._inductor.config.freezing = True
    with torch.device("cuda"):
        if name == "sd15":
            network = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
            batch = {"sample": torch.randn(BATCH_SIZE, 4, 64, 64).half()}
            batch["encoder_hidden_states"] = torch.randn(BATCH_SIZE, 77, 768).half()
        else:
            network = diffusers.DiTTransformer2DModel(out_channels=8)
            batch = {"hidden_states": torch.randn(BATCH_SIZE, 4, 32, 32).half()}
            batch["class_labels"] = torch.randint(1000, [BATCH_SIZE])
        batch["timestep"] = torch.randint(1000, [BATCH_SIZE])
    network = network.eval().half().to("cuda", memory_format=torch.channels_last)
    with tempfile.TemporaryDirectory() as own_cache, torch.inference_mode():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = own_cache
        static = {key: each.clone() for key, each in batch.items()}
        replay = graphed(torch.compile(network, dynamic=False), static)
    return torch.inference_mode()(lambda: timed_rounds(replay, [batch]))


def compile_script(name: str) -> None:
    script(name)


def script_ms(name: str) -> float:
    return statistics.median(script(name)())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--out", type=Path, default=Path(), help="a folder for photofinish's rows")
    args, lines = parser.parse_args(), []
    with start_server() as server, contextlib.ExitStack() as stack:
        # The scripts compile while photofinish prepares its first model.
        scripts = {name: stack.enter_context(server.spawn()) for name in args.models}
        for name, worker in scripts.items():
            worker.start(Call("benchmarks.gpu_diffusion:compile_script", (name,)))
        for name, worker in scripts.items():
            request = Request(
                models=(name,),
                backends=("compile-fp16",),
                batch_sizes=(BATCH_SIZE,),
                devices=("cuda",),
                random_weights=True,
                examples=4,
            )
            out = args.out / f"gpu-{name}.json"
            eager, row = measured(server, request, out, finals=False, conditions=False).rows
            assert row.latency_ms and row.status == "ok", row.reason
            worker.result()
            plain_ms = worker.call(Call("benchmarks.gpu_diffusion:script_ms", (name,)))
            ratio, real_mb = row.latency_ms.median / plain_ms, eager.memory_mb.max_allocated
            error = eager.estimate_bytes["total"] / MB / real_mb - 1
            cells = [figure(row.latency_ms.median), figure(plain_ms), f"{ratio:.3f}"]
            met = ratio <= MAX_RATIO and abs(error) <= MAX_MEMORY_ERROR
            lines.append([name, *cells, figure(real_mb), f"{error:+.2%}", met])
            print(*lines[-1], sep=" | ", flush=True)
    finish(["model", "our ms", "the script's ms", "ratio", "eager's MB", "estimate's error"], lines)


if __name__ == "__main__":
    main()
