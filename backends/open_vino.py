"""OpenVINO on the CPU, from the shared ONNX export, compiled for latency."""

import importlib.util
import inspect
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from photofinish import (
    Backend,
    Build,
    InputError,
    Loaded,
    Target,
    Unavailable,
    Variant,
    register_backend,
)
from photofinish.interfaces import Inputs
from photofinish.system.machine import has_native_bf16
from photofinish.system.packages import install_extra, is_older

from ._common.artifacts import read_facts, write_facts
from ._common.candidates import ZEROS, check_shape, match_inputs, match_outputs
from ._common.loaders import copy_files
from ._onnx.export import export
from ._onnx.graphs import MODEL_FILE, Run
from ._onnx.precision import sums_saturate
from ._onnx.qdq import Dialect
from ._onnx.static_int8 import static_int8_graph
from ._torch.modules import is_convolutional

CPU = ("cpu",)
VARIANTS = (
    Variant(name="openvino-fp32", precision="fp32", devices=CPU, default_on=CPU, shapes="free"),
    Variant(
        name="openvino-bf16",
        precision="bf16",
        devices=CPU,
        default_on=CPU if has_native_bf16() else (),
        shapes="free",
    ),
    Variant(
        name="openvino-int8",
        precision="int8",
        devices=CPU,
        default_on=CPU,
        suits=is_convolutional,
        calibrates=lambda _: True,
        shapes="free",
    ),
)
DIALECT = Dialect(against_saturation="7-bit" if sums_saturate() else None)
PRODUCT = re.compile("onvolution|FullyConnected|MatMul|RNN|Attention")
FUSED = re.compile("Convolution|Soft[mM]ax|Attention")
PRECISIONS = {"f32": "fp32", "f16": "fp16", "i8": "int8", "u8": "int8"}
IR_FILE = "model.xml"
# Earlier versions ignore the opt-out, and report each import of OpenVINO.
MIN_TELEMETRY_VERSION = "2026.5.1"


def unavailable(variant: Variant, device: str) -> str | None:
    if importlib.util.find_spec("openvino") is None:
        return f"OpenVINO is not installed; {install_extra('openvino')}"
    if is_older("openvino-telemetry", MIN_TELEMETRY_VERSION):
        return (
            f"openvino-telemetry before {MIN_TELEMETRY_VERSION} sends usage data though it is told "
            f"not to; {install_extra('openvino')}"
        )
    return None


def build(build: Build, target: Target) -> Path:
    import openvino

    if "file" in target.variant.options:
        return _build_candidate(build, target)
    graph = export(build, target)
    if target.variant.precision == "int8":
        graph = static_int8_graph(build, graph, DIALECT, _open_for_calibration)

    def convert(folder: Path) -> None:
        model = openvino.Core().read_model(graph / MODEL_FILE)
        # By default, OpenVINO would round the weights to FP16.
        openvino.save_model(model, folder / IR_FILE, compress_to_fp16=False)
        write_facts(folder, read_facts(graph))

    return build.cached("openvino", convert, of=graph.name)


def variant_for(file: Path, allow_pickle: bool) -> Variant | None:
    if file.suffix.lower() != ".xml":
        return None
    if reason := unavailable(VARIANTS[0], "cpu"):
        raise InputError(f"cannot read {file.name}: {reason}")
    import openvino

    model = openvino.Core().read_model(file)
    weights = (each for each in model.get_ops() if each.get_type_name() == "Constant")
    stored = {e.get_element_type().get_type_name() for e in weights if len(e.get_shape()) > 1}
    quantized = stored & {"i8", "u8", "i4", "u4"} or any(
        each.get_type_name() == "FakeQuantize" for each in model.get_ops()
    )
    shapes = [_shape_of(each) for each in model.inputs]
    return Variant(
        name=file.name,
        precision="int8" if quantized else "fp16" if "f16" in stored else "fp32",
        devices=CPU,
        shapes="free" if any(None in shape[1:] for shape in shapes) else "fixed",
        options={"beside": [f"{file.stem}.bin"]},
    )


def _shape_of(port: Any) -> list[int | None]:
    return [each.get_length() if each.is_static else None for each in port.get_partial_shape()]


def _build_candidate(build: Build, target: Target) -> Path:
    """Store a user's own model under the names of the model's inputs, with its outputs only."""
    import openvino

    def name_of(port: Any) -> str:
        return next(iter(sorted(port.get_names(), key=lambda name: name not in known)), "")

    known = {*target.example, ZEROS}
    model = openvino.Core().read_model(target.variant.options["file"])
    sources = match_inputs(list(map(name_of, model.inputs)), target)
    for port, source in zip(model.inputs, sources, strict=True):
        check_shape(name_of(port), _shape_of(port), source, target)
        if source is None:
            raise Unavailable(f"it takes {name_of(port)}, and the model does not; leave that out")
        port.get_tensor().set_names({source})

    def make(folder: Path) -> None:
        module: Any = build.module()
        known.update(module.output_names)
        names = [name_of(port) for port in model.outputs]
        kept, pooling = match_outputs(names, [_shape_of(port) for port in model.outputs], module)
        if pooling:
            raise Unavailable(
                "it gives a vector for each token; export it with the model's pooling"
            )
        results = [model.get_results()[index] for index in kept]
        chosen = openvino.Model(results, model.get_parameters())
        openvino.save_model(chosen, folder / IR_FILE, compress_to_fp16=False)
        write_facts(folder, {"exporter": None})

    return build.cached("openvino-candidate", make, of=target.variant.options["digest"])


def load(artifact: Path, target: Target) -> Loaded:
    precision = target.variant.precision
    request = Request(
        artifact / IR_FILE, target.example, target.threads, precision, len(target.free_axes)
    )
    layers = (each.get_rt_info() for each in request.compiled.get_runtime_model().get_ops())
    kinds = [
        layer["runtimePrecision"].astype(str)
        for layer in layers
        if PRODUCT.search(layer["layerType"].astype(str))
    ]
    products = Counter(PRECISIONS.get(kind, kind) for kind in kinds)
    promised = "file" not in target.variant.options and (precision == "int8" or products)
    if promised and not products[precision]:
        raise Unavailable(
            f"OpenVINO runs none of this model's convolutions or matrix products in "
            f"{precision.upper()} on this CPU"
        )
    floats = request.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    ran = {
        "products": products,
        "quantized_ops": products["int8"],
        "execution_precision": PRECISIONS.get(floats, floats),
        "threads": request.compiled.get_property("INFERENCE_NUM_THREADS"),
    }
    return Loaded(function=request, ran=read_facts(artifact) | ran)


class Request:
    """An inference request that reads the caller's tensors without a copy.

    It returns views of its own outputs.
    """

    def __init__(
        self, file: Path, example: Inputs, threads: int, precision: str, free_axes: int = 0
    ) -> None:
        import openvino

        core = openvino.Core()
        model = core.read_model(file)
        self._names = [
            next(name for name in example if name in each.get_names()) for each in model.inputs
        ]
        model.reshape(
            {name: with_free_axes(example[name].shape, free_axes) for name in self._names}
        )
        self.compiled = core.compile_model(model, "CPU", _settings(model, threads, precision))
        self._request = self.compiled.create_infer_request()

    def __call__(self, inputs: Inputs) -> Sequence[torch.Tensor]:
        arrays = [inputs[name].numpy() for name in self._names]
        outputs = self._request.infer(arrays, share_inputs=True, share_outputs=True)
        return [torch.from_numpy(each) for each in outputs.to_tuple()]


def with_free_axes(shape: Sequence[int], count: int) -> list[int]:
    return [*shape[: len(shape) - count], *[-1] * count]


def _settings(model: Any, threads: int, precision: str) -> dict[str, Any]:
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if precision != "int8":
        # By default, OpenVINO computes an FP32 model in 16 bits on any CPU that can.
        return settings | {"INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32"}
    # With VNNI, OpenVINO fuses a chain of small INT8 layers into one kernel, which does not report
    # its precision and fails on a long chain. Models with convolutions or attention keep their
    # fusions.
    fuses = any(FUSED.search(each.get_type_name()) for each in model.get_ops())
    return settings if fuses else settings | {"SNIPPETS_MODE": "DISABLE"}


def _open_for_calibration(folder: Path) -> Run:
    """Run a trial graph on OpenVINO's own kernels, which shows whether their sums saturate."""
    request = None

    def run(inputs: Inputs) -> list[Any]:
        nonlocal request
        request = request or Request(folder / MODEL_FILE, inputs, torch.get_num_threads(), "int8")
        return [each.numpy() for each in request(inputs)]

    return run


def export_source(artifact: Path, target: Target, folder: Path) -> str:
    import openvino

    copy_files(artifact, folder, IR_FILE, "model.bin")
    model = openvino.Core().read_model(artifact / IR_FILE)
    return f"""
import openvino


{inspect.getsource(with_free_axes)}

def load(example):
    core = openvino.Core()
    model = core.read_model(HERE / "{IR_FILE}")
    names = [next(name for name in example if name in each.get_names()) for each in model.inputs]
    model.reshape({{n: with_free_axes(example[n].shape, {len(target.free_axes)}) for n in names}})
    settings = {_settings(model, target.threads, target.variant.precision)!r}
    settings["INFERENCE_NUM_THREADS"] = THREADS
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer([inputs[name] for name in names]).to_tuple()
"""


register_backend(
    Backend(
        variants=VARIANTS,
        build=build,
        load=load,
        unavailable=unavailable,
        export=export_source,
        takes_onnx=True,
        parallel_builds=True,
        variant_for=variant_for,
    )
)
