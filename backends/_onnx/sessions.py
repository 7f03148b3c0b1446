"""Opens and runs ONNX Runtime's sessions, and finds out which kernels they run."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort
import torch

from photofinish import EngineTarget, Target, Unavailable
from photofinish.errors import is_out_of_memory, one_line
from photofinish.interfaces import Function, Inputs

from .._common.cuda import has_tf32, own_stream
from .graphs import BATCH, HOST_SYNC_OPERATORS, MODEL_FILE, feed

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# On a CPU, this fused kernel is slower than the two that it replaces.
SLOW_ON_A_CPU = ["SkipLayerNormFusion"]
PRODUCT = re.compile("Conv|MatMul|Gemm|LSTM|GRU|RNN|Attention|Einsum")
FUSED = re.compile("Attention|Gelu|LayerNorm")
INTEGER = re.compile("^Q[A-Z]|Integer|Quantize")


def why_no_provider(device: str) -> str | None:
    reinstall = "run `pip uninstall onnxruntime`, then `pip install onnxruntime-gpu`"
    if PROVIDERS[device] not in ort.get_available_providers():
        return f"this ONNX Runtime has no CUDA provider; {reinstall}"
    ours, theirs = (str(getattr(ort, "cuda_version", "")), str(torch.version.cuda))
    if device == "cuda" and ours and ours.partition(".")[0] != theirs.partition(".")[0]:
        return (
            f"onnxruntime-gpu is for CUDA {ours} and PyTorch for CUDA {theirs}; "
            "run `pip install --upgrade torch torchvision onnxruntime-gpu`"
        )
    return None


def open_session(
    model: Path | bytes,
    target: Target | EngineTarget,
    options: ort.SessionOptions,
    chosen: Mapping[str, int] = {},
) -> ort.InferenceSession:
    """Open a session on the target's device. `chosen` holds options of the CUDA provider."""
    provider = PROVIDERS[target.device.type]
    if target.device.type == "cpu":
        return ort.InferenceSession(
            model,
            options,
            providers=[provider],
            enable_fallback=False,
            disabled_optimizers=SLOW_ON_A_CPU,
        )
    # By default the arena grows in powers of two, which would count as the model's memory.
    settings = {"device_id": target.device.index or 0, "arena_extend_strategy": "kSameAsRequested"}
    settings |= chosen
    if torch.cuda.is_initialized():
        settings["user_compute_stream"] = own_stream().cuda_stream
    cannot_start = (
        f"ONNX Runtime cannot start its {provider} and would run on the CPU; check the driver, "
        "and that onnxruntime-gpu and PyTorch are built for the same CUDA version"
    )
    try:
        session = ort.InferenceSession(
            model, options, providers=[(provider, settings)], enable_fallback=False
        )
    except (RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise Unavailable(f"{cannot_start} ({one_line(error)})") from error
    # ONNX Runtime lists providers that cannot load, and then gives a CPU session in their place.
    if session.get_providers()[0] != provider:
        raise Unavailable(cannot_start)
    return session


def unbound(session: ort.InferenceSession, device: torch.device) -> Function:
    """Return a function that runs a session on inputs and outputs of any size.

    On the CPU that copies nothing. On a GPU, both pass through the host.
    """
    names = [each.name for each in session.get_inputs()]
    outputs = [each.name for each in session.get_outputs()]

    def run(inputs: Inputs) -> Sequence[torch.Tensor]:
        arrays = session.run(outputs, {name: inputs[name].numpy(force=True) for name in names})
        return [torch.from_numpy(each).to(device) for each in arrays]

    return run


class BoundSession:
    """A session that reads the caller's tensors without a copy, and writes into its own."""

    def __init__(self, session: ort.InferenceSession, target: Target, example: Inputs) -> None:
        self._session = session
        self._binding = session.io_binding()
        self._device = (target.device.type, target.device.index or 0)
        arrays = feed(session, example)
        self._inputs = {name: (array.dtype.type, array.shape) for name, array in arrays.items()}
        # This run only shows the outputs' shapes, and must not be captured.
        uncaptured = ort.RunOptions()
        uncaptured.add_run_config_entry("gpu_graph_id", "-1")
        samples = session.run(None, arrays, uncaptured)
        self._outputs = []
        for output, array in zip(session.get_outputs(), samples, strict=True):
            tensor = torch.tensor(array, device=target.device)
            self._outputs.append(tensor)
            self._binding.bind_output(
                output.name, *self._device, array.dtype.type, array.shape, tensor.data_ptr()
            )

    def __call__(self, inputs: Inputs) -> Sequence[torch.Tensor]:
        for name, (dtype, shape) in self._inputs.items():
            self._binding.bind_input(name, *self._device, dtype, shape, inputs[name].data_ptr())
        self.run()
        return self._outputs

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)


def session_options(target: Target, batch_size: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = target.threads
    options.add_free_dimension_override_by_name(BATCH, batch_size)
    return options


def kernel_facts(
    graph: Path, target: Target, example: Inputs, folder: Path, chosen: Mapping[str, int] = {}
) -> dict[str, Any]:
    """Profile one call, and return facts about the kernels that ran.

    A graph's types do not show what runs, because a kernel that is missing in one precision is
    replaced by an FP32 kernel between casts.
    """
    options = session_options(target, len(next(iter(example.values()))))
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / "profile")
    session = open_session(graph / MODEL_FILE, target, options, chosen)
    session.run(None, feed(session, example))
    profile = Path(session.end_profiling())
    events = json.loads(profile.read_text())
    profile.unlink()
    nodes = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
    provider = session.get_providers()[0]
    products = Counter(
        _precision(node) if node["provider"] == provider else "elsewhere"
        for node in nodes
        if PRODUCT.search(node["op_name"])
    )
    facts = {"provider": provider, "products": products, "quantized_ops": products["int8"]}
    facts["fused"] = Counter(node["op_name"] for node in nodes if FUSED.search(node["op_name"]))
    if target.device.type == "cuda":
        facts["cpu_nodes"] = sum(node["provider"] != provider for node in nodes)
        # Nodes that only work out shapes on the CPU do no harm; a copy to or from it does.
        kinds = {node["op_name"] for node in nodes}
        waits = not kinds.isdisjoint({*HOST_SYNC_OPERATORS, "MemcpyFromHost", "MemcpyToHost"})
        facts["cuda_graph"] = not (waits or target.free_axes or target.varying_outputs)
        allowed = session.get_provider_options()[provider].get("use_tf32") == "1"
        facts["tf32"] = allowed and has_tf32(target.device) and products["fp32"] > 0
    return facts


def _precision(node: dict[str, Any]) -> str:
    if INTEGER.search(node["op_name"]):
        return "int8"
    return "fp16" if "float16" in node["input_type_shape"][0] else "fp32"
