"""ONNX Runtime on its CPU or CUDA provider, with every graph optimization and I/O binding."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort
import torch

from photofinish import Backend, Build, Loaded, Target, Unavailable, Variant, register_backend
from photofinish.errors import is_out_of_memory, one_line
from photofinish.interfaces import Inputs

from ._artifacts import read_facts, write_facts
from ._modules import is_convolutional
from ._onnx_export import BATCH, MODEL_FILE, export, feed
from ._onnx_precision import to_fp16, to_int8

VARIANTS = (
    Variant(name="onnx-fp32", precision="fp32", default_on=("cpu",)),
    Variant(name="onnx-fp16", precision="fp16", default_on=("cuda",)),
    Variant(name="onnx-int8", precision="int8", default_on=("cpu",), calibrates=is_convolutional),
)
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
PRODUCT = re.compile("Conv|MatMul|Gemm|LSTM|GRU|RNN|Attention|Einsum")
INTEGER = re.compile("^Q[A-Z]|Integer|Quantize")


def unavailable(variant: Variant, device: str) -> str | None:
    if PROVIDERS[device] not in ort.get_available_providers():
        return "this ONNX Runtime has no CUDA provider; replace onnxruntime with onnxruntime-gpu"
    return None


def build(build: Build, target: Target) -> Path:
    """The artifact says which graph to run, and which kernels a trial of it ran."""
    precision = target.variant.precision
    graph = source = export(build, target)
    if precision == "fp16":
        graph = build.cached("onnx-fp16", lambda to: to_fp16(source, to), of=source.name)
    elif precision == "int8":
        key = {"of": source.name, "calibration": build.calibration_id}
        graph = build.cached("onnx-int8", lambda to: to_int8(build, source, to), **key)

    def trial(folder: Path) -> None:
        facts = read_facts(graph)
        example = build.batch(facts["fixed_batch_size"] or 1)
        write_facts(
            folder, facts | _kernels(graph, target, example, folder) | {"graph": graph.name}
        )

    artifact = build.cached("onnx-trial", trial, of=graph.name, on=target.device)
    products = read_facts(artifact)["products"]
    if elsewhere := products.get("elsewhere"):
        raise Unavailable(
            f"ONNX Runtime's {target.device.type.upper()} provider leaves {elsewhere} of this "
            "model's convolutions or matrix products to the CPU"
        )
    if precision != "fp32" and not products.get(precision):
        raise Unavailable(
            f"ONNX Runtime's {target.device.type.upper()} provider runs none of this model's "
            f"convolutions or matrix products in {precision.upper()}"
        )
    return artifact


def load(artifact: Path, target: Target) -> Loaded:
    facts = read_facts(artifact)
    model = artifact.with_name(facts.pop("graph")) / MODEL_FILE
    session = open_session(model, target, _options(target, target.batch_size))
    ran = {"io_binding": True, "threads": session.get_session_options().intra_op_num_threads}
    return Loaded(function=BoundSession(session, target), ran=facts | ran)


def open_session(model: Path, target: Target, options: ort.SessionOptions) -> ort.InferenceSession:
    provider = PROVIDERS[target.device.type]
    if target.device.type == "cpu":
        return ort.InferenceSession(model, options, providers=[provider], enable_fallback=False)
    # By default its arena grows in powers of two, which would count as the model's memory.
    settings = {"device_id": target.device.index or 0, "arena_extend_strategy": "kSameAsRequested"}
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
    # It lists providers that cannot load, and then gives a CPU session in their place.
    if session.get_providers()[0] != provider:
        raise Unavailable(cannot_start)
    return session


class BoundSession:
    """Reads the caller's tensors where they are, and writes into tensors of its own."""

    def __init__(self, session: ort.InferenceSession, target: Target) -> None:
        self._session = session
        self._binding = session.io_binding()
        self._place = (target.device.type, target.device.index or 0)
        self._on_gpu = target.device.type == "cuda"
        example = {name: tensor.cpu() for name, tensor in target.example.items()}
        arrays = feed(example, [each.name for each in session.get_inputs()])
        self._inputs = {name: (array.dtype.type, array.shape) for name, array in arrays.items()}
        self._outputs = []
        for output, array in zip(session.get_outputs(), session.run(None, arrays), strict=True):
            tensor = torch.tensor(array, device=target.device)
            self._outputs.append(tensor)
            self._binding.bind_output(
                output.name, *self._place, array.dtype.type, array.shape, tensor.data_ptr()
            )

    def __call__(self, inputs: Inputs) -> Sequence[torch.Tensor]:
        for name, (dtype, shape) in self._inputs.items():
            self._binding.bind_input(name, *self._place, dtype, shape, inputs[name].data_ptr())
        if self._on_gpu:
            # The session has a stream of its own, which does not wait for PyTorch's.
            torch.cuda.current_stream().synchronize()
        self._session.run_with_iobinding(self._binding)
        return self._outputs


def _options(target: Target, batch_size: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = target.threads
    options.add_free_dimension_override_by_name(BATCH, batch_size)
    return options


def _kernels(graph: Path, target: Target, example: Inputs, folder: Path) -> dict[str, Any]:
    """From a profile, since a graph's types do not say what runs: kernels that are missing in a
    precision are replaced by FP32 ones between casts.
    """
    options = _options(target, len(next(iter(example.values()))))
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / "profile")
    session = open_session(graph / MODEL_FILE, target, options)
    session.run(None, feed(example, [each.name for each in session.get_inputs()]))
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
    if target.device.type == "cuda":
        facts["cpu_nodes"] = sum(node["provider"] != provider for node in nodes)
        facts["tf32"] = session.get_provider_options()[provider].get("use_tf32") == "1"
    return facts


def _precision(node: dict[str, Any]) -> str:
    if INTEGER.search(node["op_name"]):
        return "int8"
    return "fp16" if "float16" in node["input_type_shape"][0] else "fp32"


register_backend(Backend(variants=VARIANTS, build=build, load=load, unavailable=unavailable))
