"""Short scripts that run photofinish's artifacts on each runtime, without its backends."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch

from benchmarks.plain_gpu import Batch, graphed
from photofinish.scenarios.inference.specs import RowSpec

Script = Callable[[Batch], object]


def module(artifact: Path, spec: RowSpec, example: Batch) -> Script:
    loaded = torch.load(artifact / "module.pt", spec.device, weights_only=False)
    return lambda batch: loaded(*batch.values())


def torchscript(artifact: Path, spec: RowSpec, example: Batch) -> Script:
    loaded = torch.jit.load(artifact / "model.pt")
    return lambda batch: loaded(*batch.values())


def captured(artifact: Path, spec: RowSpec, example: Batch) -> Script:
    loaded = torch.load(artifact / "module.pt", spec.device, weights_only=False)
    forward = loaded.module if spec.device == "cuda" else loaded
    if spec.variant.startswith("compile"):
        config = torch._inductor.config
        config.freezing = config.freezing_discard_parameters = True
        config.compile_threads = 1
        forward = torch.compile(forward, dynamic=False)
    if spec.device == "cpu":
        return lambda batch: forward(*batch.values())
    return graphed(lambda **batch: forward(*batch.values()), loaded.buffers_for(example))


def onnx(artifact: Path, spec: RowSpec, example: Batch) -> Script:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = spec.threads
    file = (artifact / "model.onnx").resolve()
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda batch: session.run(None, {name: batch[name].numpy() for name in names})


def open_vino(artifact: Path, spec: RowSpec, example: Batch) -> Script:
    import openvino

    model = openvino.Core().read_model(artifact / "model.xml")
    names = [each.any_name for each in model.inputs]
    model.reshape({name: list(example[name].shape) for name in names})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": spec.threads}
    if spec.variant.endswith("fp32"):
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    compiled = openvino.compile_model(model, "CPU", settings)
    return lambda batch: compiled([batch[name].numpy() for name in names])


ON_BOTH = {"eager": module, "torchscript": torchscript, "compile": captured}
SCRIPTS = {
    "cpu": ON_BOTH | {"dynamic": module, "onnx": onnx, "openvino": open_vino},
    "cuda": ON_BOTH | {"cudagraph": captured},
}


class Timed:
    """Times a script with a clock of its own, in turns with a row."""

    @torch.inference_mode()
    def __init__(self, artifact: Path, spec: RowSpec) -> None:
        torch.set_num_threads(spec.threads)
        torch.backends.cudnn.benchmark = spec.variant != "eager-fp32"
        size = spec.batch_size
        stored = [spec.prepared.inputs.read(index * size, size) for index in range(4)]
        batches = [{k: torch.tensor(v, device=spec.device) for k, v in b.items()} for b in stored]
        self._call = SCRIPTS[spec.device][spec.variant.split("-")[0]](artifact, spec, batches[0])
        self._wait = torch.cuda.synchronize if spec.device == "cuda" else lambda: None
        self._batches = itertools.cycle(batches)

    def warm_up(self, calls: int | None = None) -> float:
        return self.timing(5, 1)[0]

    @torch.inference_mode()
    def timing(self, dropped: int, calls: int) -> list[float]:
        times_ms = []
        for batch in itertools.islice(self._batches, dropped + calls):
            start = time.perf_counter()
            self._call(batch)
            self._wait()
            times_ms.append((time.perf_counter() - start) * 1e3)
        return times_ms[dropped:]
