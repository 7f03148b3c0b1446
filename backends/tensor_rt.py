"""TensorRT, or TensorRT-RTX where only that is installed, from the shared ONNX export.

Networks are strongly typed: the graph's casts and quantize nodes set the precision, not flags.
"""

import importlib
import importlib.util
from collections.abc import Sequence
from dataclasses import replace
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
from ._common.cuda import TF32_CAPABILITY, buffers_like
from ._common.loaders import CAPTURE, copy_files, torch_loader
from ._onnx import graphs
from ._onnx.export import export
from ._onnx.precision import PRODUCTS, fp16_graph, operators_by_precision
from ._onnx.qdq import Dialect
from ._onnx.static_int8 import static_int8_graph
from ._tensorrt.engines import Context, checked, logger, open_engine

GPU = ("cuda",)
_VARIANTS = (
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
VARIANTS = tuple(replace(each, shapes="buckets") for each in _VARIANTS)
RUNTIMES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
MIN_VERSIONS = {"tensorrt": 11, "tensorrt_rtx": 1}
DIALECT = Dialect(signed=True, scale_type=np.float16)
ENGINE_FILE = "model.engine"
LOADER_FACTS = ("outputs", "profiles", "cuda_graph")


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

    return build.cached("engine", make, of=graph.name, on=target.device, at=_profiles(target))


def _profiles(target: Target) -> list[list[int]]:
    """List the shape of the first input in each of an engine's optimization profiles."""
    return [list(next(iter(each.values())).shape) for each in target.buckets or [target.example]]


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
    """Build an engine with a profile for each bucket, so that kernels are chosen for one shape."""
    precision = target.variant.precision
    operators, captures = _inspect_graph(graph)
    multiplied_in = {each for each, kinds in operators.items() if kinds.keys() & PRODUCTS}
    if precision not in ("fp32", *multiplied_in):
        raise Unavailable(f"no convolution or matrix product of its graph is {precision.upper()}")
    trt, log = importlib.import_module(runtime), logger(runtime)
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(str(graph / graphs.MODEL_FILE)):
        faults = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
        raise RuntimeError(f"{RUNTIMES[runtime]} cannot parse the graph: {faults}")
    config = builder.create_builder_config()
    _add_profiles(builder, network, config, target.buckets or [target.example])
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
        "profiles": _profiles(target),
        "outputs": [each.name for each in graphs.load(graph).graph.outputs],
    }
    write_facts(folder, read_facts(graph) | facts)


def _add_profiles(builder: Any, network: Any, config: Any, examples: Sequence[Inputs]) -> None:
    inputs = list(map(network.get_input, range(network.num_inputs)))
    for tensor in inputs:
        # Only sizes that differ stay free. With a free size, TensorRT-RTX starts on general
        # kernels, which a CUDA graph would keep.
        by_axis = zip(*(each[tensor.name].shape for each in examples), strict=True)
        tensor.shape = tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in by_axis)
    for example in examples:
        profile = builder.create_optimization_profile()
        for tensor in inputs:
            profile.set_shape(tensor.name, *[tuple(example[tensor.name].shape)] * 3)
        config.add_optimization_profile(profile)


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
    settings = {key: facts[key] for key in LOADER_FACTS}
    examples = target.buckets or [target.example]
    function = open_engine(str(_installed()), artifact / ENGINE_FILE, examples, **settings)
    del facts["outputs"]
    return Loaded(function=function, ran=facts)


def _installed() -> str | None:
    return next((name for name in RUNTIMES if importlib.util.find_spec(name)), None)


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
    settings = ", ".join(f"{key}={read_facts(artifact)[key]!r}" for key in LOADER_FACTS)
    body = f'return open_engine("{_installed()}", HERE / "{ENGINE_FILE}", [tensors], {settings})'
    helpers = (*CAPTURE, buffers_like, logger, checked, Context, open_engine)
    return "import functools\nimport importlib\n" + torch_loader(target, body, *helpers)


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
