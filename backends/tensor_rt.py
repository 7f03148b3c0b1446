"""TensorRT, or TensorRT-RTX where only that is installed, from the shared ONNX export.

Networks are strongly typed: the graph's casts and quantize nodes set the precision, not flags.
"""

import functools
import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch

from photofinish import Backend, Build, Loaded, Target, Unavailable, Variant, register_backend
from photofinish.errors import one_line
from photofinish.interfaces import Inputs
from photofinish.storage import cache
from photofinish.storage.paths import cache_folder
from photofinish.system.packages import install_extra, versions

from ._common.artifacts import read_facts, write_facts
from ._common.cuda import TF32_CAPABILITY, buffers_like, capture, own_stream
from ._common.loaders import CALL_MODULE, CAPTURE, copy_files, torch_loader
from ._onnx import graphs
from ._onnx.export import export
from ._onnx.precision import PRODUCTS, fp16_graph, operators_by_precision, static_int8_graph
from ._onnx.qdq import Dialect
from ._torch.modules import by_name

GPU = ("cuda",)
VARIANTS = (
    Variant(name="tensorrt-fp32", precision="fp32", devices=GPU),
    Variant(name="tensorrt-fp16", precision="fp16", devices=GPU, default_on=GPU),
    Variant(
        name="tensorrt-int8",
        precision="int8",
        devices=GPU,
        default_on=GPU,
        calibrates=lambda _: True,
    ),
)
RUNTIMES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
MIN_VERSIONS = {"tensorrt": 11, "tensorrt_rtx": 1}
DIALECT = Dialect(signed=True, scale_type=np.float16)
ENGINE_FILE = "model.engine"


def unavailable(variant: Variant, device: str) -> str | None:
    cure = install_extra("tensorrt")
    if (name := _installed()) is None:
        return f"TensorRT is not installed; {cure}"
    cuda = str(torch.version.cuda).partition(".")[0]
    built_for = [each[-2:] for each in versions() if each[:-2] == f"{name.replace('_', '-')}-cu"]
    if built_for and cuda not in built_for:
        return f"{RUNTIMES[name]} is for CUDA {built_for[0]} and PyTorch for CUDA {cuda}; {cure}"
    try:
        version = importlib.import_module(name).__version__
    except (ImportError, OSError) as error:
        return f"{RUNTIMES[name]} does not load ({one_line(error, 120)}); {cure}"
    if int(version.partition(".")[0]) < MIN_VERSIONS[name]:
        return f"{RUNTIMES[name]} {version} is older than {MIN_VERSIONS[name]}; {cure}"
    return None


def build(build: Build, target: Target) -> Path:
    graph = graph_for(build, target)

    def make(folder: Path) -> None:
        capability = torch.cuda.get_device_capability(target.device)
        build_engine(str(_installed()), graph, target, capability, folder)

    return build.cached("engine", make, of=graph.name, on=target.device, at=target.batch_size)


def graph_for(build: Build, target: Target) -> Path:
    """Return the graph for a row's precision.

    In an INT8 graph, all that is not quantized is FP16.
    """
    graph = export(build, target)
    if target.variant.precision == "int8":
        graph = static_int8_graph(build, graph, DIALECT, _simulated)
    return graph if target.variant.precision == "fp32" else fp16_graph(build, graph)


def build_engine(
    runtime: str, graph: Path, target: Target, capability: tuple[int, int], folder: Path
) -> None:
    """Build an engine for one batch size, so that every kernel is chosen for that shape."""
    precision = target.variant.precision
    operators, captures = _inspect_graph(graph)
    multiplied_in = {each for each, kinds in operators.items() if kinds.keys() & PRODUCTS}
    if precision not in ("fp32", *multiplied_in):
        raise Unavailable(f"no convolution or matrix product of its graph is {precision.upper()}")
    trt, log = importlib.import_module(runtime), _log(runtime)
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(str(graph / graphs.MODEL_FILE)):
        faults = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
        raise RuntimeError(f"{RUNTIMES[runtime]} cannot parse the graph: {faults}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        # With a free dimension, TensorRT-RTX starts on general kernels, which a CUDA graph would
        # keep.
        tensor.shape = shape = tuple(target.example[tensor.name].shape)
        profile.set_shape(tensor.name, shape, shape, shape)
    config.add_optimization_profile(profile)
    if runtime == "tensorrt":
        engine = _build_with_timing_cache(builder, network, config, target)
    else:
        _set_compute_capability(trt, config, capability)
        engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise RuntimeError(f"{RUNTIMES[runtime]} cannot build an engine: {'; '.join(log.errors)}")
    (folder / ENGINE_FILE).write_bytes(engine)
    tf32 = capability >= TF32_CAPABILITY and config.get_flag(trt.BuilderFlag.TF32)
    facts = {
        "runtime": RUNTIMES[runtime],
        "tf32": tf32 and "fp32" in multiplied_in,
        "operators": operators,
        "quantized_ops": sum(operators.get("int8", {}).values()),
        "engine_mb": round(engine.nbytes / 2**20, 3),
        "cuda_graph": captures,
        "outputs": [each.name for each in graphs.load(graph).graph.outputs],
    }
    write_facts(folder, read_facts(graph) | facts)


def _inspect_graph(graph: Path) -> tuple[dict[str, dict[str, int]], bool]:
    """Return a graph's operators by precision, and whether a CUDA graph can hold them."""
    model = graphs.load(graph)
    captures = graphs.HOST_SYNC_OPERATORS.isdisjoint(node.op_type for node in model.graph)
    return operators_by_precision(model), captures


def timing_cache(name: str, target: Target) -> Path:
    """Return the file of kernel timings that all models share on this GPU with these libraries."""
    key = cache.digest(torch.cuda.get_device_name(target.device), versions())
    folder = cache_folder() / "tensorrt"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{name}-{key}.timings"


def _build_with_timing_cache(builder: Any, network: Any, config: Any, target: Target) -> Any:
    file = timing_cache("onnx", target)
    with cache.lock(file.name):
        timings = config.create_timing_cache(file.read_bytes() if file.exists() else b"")
        # TensorRT refuses a timing cache that a killed build left half written.
        if timings is None or not config.set_timing_cache(timings, False):
            timings = config.create_timing_cache(b"")
            config.set_timing_cache(timings, False)
        engine = builder.build_serialized_network(network, config)
        file.write_bytes(timings.serialize())
    return engine


def _set_compute_capability(trt: Any, config: Any, capability: tuple[int, int]) -> None:
    """Tell TensorRT-RTX which kind of GPU to build for.

    It times no kernels while building, and finishes the engine while loading it.
    """
    kind = getattr(trt.ComputeCapability, "SM{}{}".format(*capability), None)
    if kind is None:
        raise Unavailable(
            "TensorRT-RTX does not build for compute capability {}.{}, and TensorRT is not "
            "installed; {}".format(*capability, install_extra("tensorrt"))
        )
    config.num_compute_capabilities = 1
    config.set_compute_capability(kind, 0)


def load(artifact: Path, target: Target) -> Loaded:
    facts = read_facts(artifact)
    own_stream()
    engine = Engine(str(_installed()), artifact / ENGINE_FILE, target.example, facts.pop("outputs"))
    if facts["cuda_graph"]:
        return Loaded(function=capture(engine, buffers_like(target.example)), ran=facts)
    return Loaded(function=by_name(engine, target), ran=facts)


class Engine:
    """An engine that runs on PyTorch's stream, and reads the caller's tensors without a copy.

    It writes into tensors of its own. An engine may list its tensors in any order, so `outputs`
    names them in the model's order.
    """

    def __init__(self, runtime: str, file: Path, example: Inputs, outputs: Sequence[str]) -> None:
        trt, self._log = importlib.import_module(runtime), _log(runtime)
        self._runtime = trt.Runtime(self._log)
        self._engine = self._checked(self._runtime.deserialize_cuda_engine(file.read_bytes()))
        self._context = self._checked(self._engine.create_execution_context())
        names = [self._engine.get_tensor_name(each) for each in range(self._engine.num_io_tensors)]
        # An export leaves out inputs that the model does not use.
        self._input_indices: Mapping[str, int] = {n: i for i, n in enumerate(example) if n in names}
        device = next(iter(example.values())).device
        self._outputs = []
        for name in outputs:
            kind = trt.nptype(self._engine.get_tensor_dtype(name))
            blank = np.zeros(tuple(self._context.get_tensor_shape(name)), kind)
            self._outputs.append(tensor := torch.tensor(blank, device=device))
            self._checked(self._context.set_tensor_address(name, tensor.data_ptr()))

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        for name, index in self._input_indices.items():
            self._context.set_tensor_address(name, tensors[index].data_ptr())
        self._checked(self._context.execute_async_v3(torch.cuda.current_stream().cuda_stream))
        return self._outputs

    def _checked(self, answer: Any) -> Any:
        """Raise the logged errors if a call failed. TensorRT itself only returns None or False."""
        if answer is None or answer is False:
            raise RuntimeError(f"the engine does not run: {'; '.join(self._log.errors)}")
        return answer


def _installed() -> str | None:
    return next((name for name in RUNTIMES if importlib.util.find_spec(name)), None)


@functools.cache
def _log(runtime: str) -> Any:
    """Return the one logger of this process, since TensorRT keeps the first that it is given."""
    base: Any = importlib.import_module(runtime).ILogger

    class Log(base):
        def __init__(self) -> None:
            base.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(base.Severity.ERROR):
                self.errors.append(message.replace("OutOfMemory", "out of memory"))

    return Log()


def _simulated(folder: Path) -> graphs.Run:
    """Run a trial INT8 graph in floating point.

    The CPU's own integer kernels round and saturate as no GPU does.
    """
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return graphs.runner(folder, options)


def export_source(artifact: Path, target: Target, folder: Path) -> str:
    """Copy the engine into `folder`, and return the source of its loader.

    An engine runs only on the kind of GPU and the version of TensorRT that built it.
    """
    copy_files(artifact, folder, ENGINE_FILE)
    facts = read_facts(artifact)
    arguments = f'"{_installed()}", HERE / "{ENGINE_FILE}", tensors, {facts["outputs"]!r}'
    body = f"own_stream()\nmodule = Engine({arguments})\n"
    body += "return capture(module, tensors)" if facts["cuda_graph"] else CALL_MODULE
    return "import functools\nimport importlib\n" + torch_loader(
        target, body, _log, Engine, *CAPTURE
    )


register_backend(
    Backend(
        variants=VARIANTS,
        build=build,
        load=load,
        unavailable=unavailable,
        export=export_source,
        takes_onnx=True,
    )
)
