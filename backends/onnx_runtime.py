"""ONNX Runtime on its CPU or CUDA provider, with every graph optimization and I/O binding."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
import torch

from photofinish import Backend, Build, Loaded, Target, Unavailable, Variant, register_backend
from photofinish.errors import is_out_of_memory, one_line
from photofinish.interfaces import Function, Inputs

from ._common.artifacts import read_facts, write_facts
from ._common.cuda import Graph, buffers_like, has_tf32, own_stream
from ._common.loaders import copy_files
from ._onnx.export import export, size_for
from ._onnx.graphs import BATCH, DATA_FILE, HOST_SYNC_OPERATORS, MODEL_FILE, feed, runner
from ._onnx.precision import dynamic_int8_graph, fp16_graph, static_int8_graph, sums_saturate
from ._onnx.qdq import Dialect
from ._onnx.rewrites import fuse_attention
from ._onnx.user_graph import given_graph
from ._torch.modules import is_convolutional

VARIANTS = (
    Variant(name="onnx-fp32", precision="fp32", default_on=("cpu",)),
    Variant(name="onnx-fp16", precision="fp16", default_on=("cuda",)),
    Variant(name="onnx-int8", precision="int8", default_on=("cpu",), calibrates=is_convolutional),
)
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# Linear layers stay FP32: with outputs on 256 levels, close classes would tie.
DIALECT = Dialect(
    products=("Conv",), outputs=True, against_saturation="unsigned" if sums_saturate() else None
)
# On a CPU, this fused kernel is slower than the two that it replaces.
SLOW_ON_A_CPU = ["SkipLayerNormFusion"]
PRODUCT = re.compile("Conv|MatMul|Gemm|LSTM|GRU|RNN|Attention|Einsum")
FUSED = re.compile("Attention|Gelu|LayerNorm")
INTEGER = re.compile("^Q[A-Z]|Integer|Quantize")
# One call of this graph launches a kernel of ONNX Runtime's own, not one of cuBLAS or cuDNN.
PROBE = """
    <ir_version: 8, opset_import: ["": 18]>
    probe (float[2] x) => (float[2] y) { y = Neg(x) }
"""
NO_KERNEL_IMAGE = "no kernel image is available"


def unavailable(variant: Variant, device: str) -> str | None:
    if device == "cuda" and variant.precision == "int8":
        return (
            "ONNX Runtime's CUDA provider has no kernels for its INT8 graphs; "
            "use tensorrt-int8 on a GPU, or --device cpu"
        )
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


def build(build: Build, target: Target) -> Path:
    """Build an artifact that names the graph to run, and the kernels that a trial of it ran."""
    precision = target.variant.precision
    if target.device.type == "cuda":
        check_kernels_launch(target)
    graph = graph_for(build, target)
    size = target.batch_size if target.device.type == "cuda" else 1

    def trial(folder: Path) -> None:
        facts = read_facts(graph)
        example = build.batch(size_for(graph, size))
        write_facts(
            folder, facts | _kernels(graph, target, example, folder) | {"graph": graph.name}
        )

    artifact = build.cached("onnx-trial", trial, of=graph.name, on=target.device, at=size)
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


def check_kernels_launch(target: Target) -> None:
    """Refuse a GPU for which this release holds no code. Only launching a kernel shows that."""
    model = onnx.parser.parse_model(PROBE).SerializeToString()
    session = open_session(model, target, ort.SessionOptions())
    try:
        session.run(None, {"x": torch.ones(2).numpy()})
    except Exception as error:
        if NO_KERNEL_IMAGE not in str(error):
            raise
        raise Unavailable(
            f"onnxruntime-gpu {ort.__version__} has no code for this GPU; install a release that "
            "has (1.28 has code for a B200), or use the tensorrt or compile variants"
        ) from error


def graph_for(build: Build, target: Target) -> Path:
    """Return the graph for a row's precision.

    INT8 is static for convolutional models. Other models have outliers, which make dynamic scales
    better.
    """
    precision = target.variant.precision
    if build.onnx and precision == "fp32":
        return given_graph(build)
    graph = export(build, target)
    if precision == "int8" and _is_convolutional(build):
        return static_int8_graph(build, graph, DIALECT, runner)
    graph = _with_fused_attention(build, graph)
    lower = {"fp16": fp16_graph, "int8": dynamic_int8_graph}.get(precision)
    return lower(build, graph) if lower else graph


def _is_convolutional(build: Build) -> bool:
    """Return whether the model is convolutional.

    The answer is cached, so that a row whose graph is cached does not load the model.
    """

    def make(folder: Path) -> None:
        write_facts(folder, {"convolutional": is_convolutional(build.module())})

    return read_facts(build.cached("kind", make))["convolutional"]


def _with_fused_attention(build: Build, source: Path) -> Path:
    def make(folder: Path) -> None:
        fused = fuse_attention(source, folder, build.batch(size_for(source, 3)))
        write_facts(folder, read_facts(source) if fused else {})

    folder = build.cached("onnx-fused", make, of=source.name)
    return folder if read_facts(folder) else source


def load(artifact: Path, target: Target) -> Loaded:
    facts = read_facts(artifact)
    model = artifact.with_name(facts.pop("graph")) / MODEL_FILE
    graphed = facts.get("cuda_graph", False)
    session = open_session(model, target, _options(target, target.batch_size), graphed)
    bound = BoundSession(session, target)
    function: Function = bound
    if graphed:
        # The session captures its first runs, and from then on replays them on the same addresses.
        buffers = buffers_like(target.example)
        function = Graph(bound, bound.run, buffers, bound(buffers))
    ran = {"io_binding": True, "threads": session.get_session_options().intra_op_num_threads}
    return Loaded(function=function, ran=facts | ran)


def open_session(
    model: Path | bytes, target: Target, options: ort.SessionOptions, graphed: bool = False
) -> ort.InferenceSession:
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
    settings["enable_cuda_graph"] = int(graphed)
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


class BoundSession:
    """A session that reads the caller's tensors without a copy, and writes into its own."""

    def __init__(self, session: ort.InferenceSession, target: Target) -> None:
        self._session = session
        self._binding = session.io_binding()
        self._device = (target.device.type, target.device.index or 0)
        arrays = feed(session, target.example)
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


def _options(target: Target, batch_size: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = target.threads
    options.add_free_dimension_override_by_name(BATCH, batch_size)
    return options


def _kernels(graph: Path, target: Target, example: Inputs, folder: Path) -> dict[str, Any]:
    """Profile one call, and return facts about the kernels that ran.

    A graph's types do not show what runs, because a kernel that is missing in one precision is
    replaced by an FP32 kernel between casts.
    """
    options = _options(target, len(next(iter(example.values()))))
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / "profile")
    session = open_session(graph / MODEL_FILE, target, options)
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
        facts["cuda_graph"] = kinds.isdisjoint(
            {*HOST_SYNC_OPERATORS, "MemcpyFromHost", "MemcpyToHost"}
        )
        allowed = session.get_provider_options()[provider].get("use_tf32") == "1"
        facts["tf32"] = allowed and has_tf32(target.device) and products["fp32"] > 0
    return facts


def _precision(node: dict[str, Any]) -> str:
    if INTEGER.search(node["op_name"]):
        return "int8"
    return "fp16" if "float16" in node["input_type_shape"][0] else "fp32"


def export_source(artifact: Path, target: Target, folder: Path) -> str:
    """Copy the graph into `folder`, and return the source of its loader.

    The loader takes arrays on the host, so on a GPU each call also pays for the copies.
    """
    copy_files(artifact.with_name(read_facts(artifact)["graph"]), folder, MODEL_FILE, DATA_FILE)
    on_cpu = target.device.type == "cpu"
    return f"""
import onnxruntime as ort

PROVIDER = "{PROVIDERS[target.device.type]}"
THREADS = {target.threads}


def load(example):
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_free_dimension_override_by_name("{BATCH}", BATCH_SIZE)
    {"" if on_cpu else "ort.preload_dlls()"}
    session = ort.InferenceSession(
        HERE / "{MODEL_FILE}",
        options,
        providers=[PROVIDER],
        disabled_optimizers={SLOW_ON_A_CPU if on_cpu else []},
    )
    if session.get_providers()[0] != PROVIDER:
        raise RuntimeError(f"ONNX Runtime cannot start its {{PROVIDER}}")
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: session.run(None, {{name: inputs[name] for name in names}})
""".replace("\n    \n", "\n")


register_backend(
    Backend(
        variants=VARIANTS,
        build=build,
        load=load,
        unavailable=unavailable,
        export=export_source,
        takes_onnx=True,
        parallel_builds=True,
    )
)
