"""Hold `onnx-fp16` against a plain session of the same graph under each set of provider options.

Each session replays a CUDA graph at batch 64. Our row may be at most 5% slower than the best.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

from benchmarks.harness import finish, measured, planned
from photofinish.errors import RowFailure
from photofinish.processes.remote import Call
from photofinish.report.text import figure
from photofinish.request import Request
from photofinish.runs.server import start_server

BATCH_SIZE, MAX_RATIO, LIMIT_S = 64, 1.05, 20
CHOICES = ((), ("prefer_nhwc",), ("prefer_nhwc", "fuse_conv_bias"))


def plain_session_ms(graph: Path, choice: tuple[str, ...]) -> float:
    options, settings = ort.SessionOptions(), dict.fromkeys([*choice, "enable_cuda_graph"], 1)
    options.add_free_dimension_override_by_name("batch", BATCH_SIZE)
    session = ort.InferenceSession(graph, options, [("CUDAExecutionProvider", settings)])
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    binding, (given,), (output,) = session.io_binding(), session.get_inputs(), session.get_outputs()
    images = np.random.default_rng(0).standard_normal(given.shape, np.float32)
    binding.bind_ortvalue_input(given.name, ort.OrtValue.ortvalue_from_numpy(images, "cuda"))
    binding.bind_output(output.name, "cuda")
    times_ms = []
    for _ in range(110):
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        times_ms.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times_ms[10:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50", "mobilenet"])
    lines = []
    with start_server() as server:
        for model in parser.parse_args().models:
            request = Request(
                models=(model,),
                backends=("onnx-fp16",),
                batch_sizes=(BATCH_SIZE,),
                devices=("cuda",),
                random_weights=True,
                examples=64,
            )
            row = measured(server, request, finals=False, preflight=False, conditions=False).rows[1]
            assert row.latency_ms and row.status == "ok", row.reason
            with planned(server, request) as jobs:
                graph = (server.call(jobs[1].build).artifact / "model.onnx").resolve()
            times_ms, cells = [], []
            for choice in CHOICES:
                call = Call("benchmarks.gpu_onnx_options:plain_session_ms", (graph, choice))
                try:
                    times_ms.append(server.call(call, LIMIT_S))
                    cells.append(figure(times_ms[-1]))
                except RowFailure as failure:
                    cells.append(failure.status)
            ratio, chosen = row.latency_ms.median / min(times_ms), row.ran["provider_options"]
            ours = f"{figure(row.latency_ms.median)} ({', '.join(chosen) or 'defaults'})"
            lines.append([model, ours, *cells, f"{ratio:.3f}", ratio <= MAX_RATIO])
            print(*lines[-1], row.ran["option_trials_ms"], sep=" | ", flush=True)
    headers = ["model", "our ms", "defaults", "prefer_nhwc", "and fuse_conv_bias", "ours ÷ best"]
    finish(headers, lines)


if __name__ == "__main__":
    main()
