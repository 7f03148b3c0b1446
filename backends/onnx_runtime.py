"""ONNX Runtime on its CPU or CUDA provider, with every graph optimization and I/O binding."""

from pathlib import Path

import onnx
import onnxruntime as ort
import torch

from photofinish import Backend, Build, Loaded, Target, Unavailable, Variant, register_backend
from photofinish.interfaces import Function

from ._common.artifacts import read_facts, write_facts
from ._common.cuda import Graph, buffers_like, per_shape
from ._common.loaders import any_batch, copy_files
from ._onnx.candidate import candidate_graph, variant_for
from ._onnx.cuda_options import fastest_options, has_convolutions
from ._onnx.dynamic_int8 import dynamic_int8_graph
from ._onnx.export import export, size_for
from ._onnx.generation import ENGINE
from ._onnx.graphs import BATCH, DATA_FILE, MODEL_FILE, runner
from ._onnx.precision import fp16_graph, sums_saturate
from ._onnx.qdq import Dialect
from ._onnx.rewrites import fuse_attention
from ._onnx.sessions import (
    PROVIDERS,
    SLOW_ON_A_CPU,
    BoundSession,
    kernel_facts,
    open_session,
    session_options,
    unbound,
    why_no_provider,
)
from ._onnx.static_int8 import static_int8_graph
from ._onnx.user_graph import given_graph
from ._torch.modules import is_convolutional

VARIANTS = (
    Variant(name="onnx-fp32", precision="fp32", default_on=("cpu",), shapes="free"),
    Variant(name="onnx-fp16", precision="fp16", default_on=("cuda",), shapes="free"),
    Variant(
        name="onnx-int8",
        precision="int8",
        default_on=("cpu",),
        generates_on=("cpu",),
        calibrates=is_convolutional,
        options={"calibrates_on_spare_examples": True},
        shapes="free",
    ),
    Variant(name="onnx-int4", precision="int4", only_generates=True),
)
# Linear layers stay FP32: with outputs on 256 levels, close classes would tie.
DIALECT = Dialect(
    products=("Conv",), outputs=True, against_saturation="unsigned" if sums_saturate() else None
)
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
    return why_no_provider(device)


def build(build: Build, target: Target) -> Path:
    """Build an artifact that links to the graph to run, and says what a trial of it showed."""
    precision = target.variant.precision
    if target.device.type == "cuda":
        check_kernels_launch(target)
    graph = graph_for(build, target)
    size = target.batch_size if target.device.type == "cuda" else 1

    def trial(folder: Path) -> None:
        example = build.batch(size_for(graph, size))
        facts = read_facts(graph) | kernel_facts(graph, target, example, folder)
        if target.device.type == "cuda" and has_convolutions(graph):
            facts |= fastest_options(graph, target, example, facts["cuda_graph"])
            if chosen := facts["provider_options"]:
                facts |= kernel_facts(graph, target, example, folder, chosen)
        for file in (graph / name for name in (MODEL_FILE, DATA_FILE) if (graph / name).exists()):
            (folder / file.name).symlink_to(Path("..", graph.name, file.name))
        write_facts(folder, facts)

    artifact = build.cached("onnx-trial", trial, of=graph.name, on=target.device, at=size)
    products = read_facts(artifact)["products"]
    if elsewhere := products.get("elsewhere"):
        raise Unavailable(
            f"ONNX Runtime's {target.device.type.upper()} provider leaves {elsewhere} of this "
            "model's convolutions or matrix products to the CPU"
        )
    # A candidate's name promises no precision, and its facts say what ran.
    if precision != "fp32" and not products.get(precision) and "file" not in target.variant.options:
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
    if "file" in target.variant.options:
        return candidate_graph(build, target)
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
    # ONNX Runtime looks for the weights beside the graph, and follows no link to them.
    model, graphed = (artifact / MODEL_FILE).resolve(), facts.get("cuda_graph", False)
    chosen = facts.get("provider_options", {}) | {"enable_cuda_graph": int(graphed)}
    session = open_session(model, target, session_options(target, target.batch_size), chosen)
    is_bound = not target.varying_outputs and not (target.free_axes and target.device.type == "cpu")
    function: Function
    if not is_bound:
        function = unbound(session, target.device)
    elif target.free_axes:
        function = per_shape(lambda inputs: BoundSession(session, target, inputs))
    else:
        function = bound = BoundSession(session, target, target.example)
        if graphed:
            # The session captures its first runs, and then replays them on the same addresses.
            buffers = buffers_like(target.example)
            function = Graph(bound, bound.run, buffers, bound(buffers))
    ran = {"io_binding": is_bound, "threads": session.get_session_options().intra_op_num_threads}
    return Loaded(function=function, ran=facts | ran)


def export_source(artifact: Path, target: Target, folder: Path) -> str:
    """Copy the graph into `folder`, and return the source of its loader.

    The loader takes arrays on the host, so on a GPU each call also pays for the copies.
    """
    copy_files(artifact, folder, MODEL_FILE, DATA_FILE)
    on_cpu = target.device.type == "cpu"
    short = "" if read_facts(artifact)["fixed_batch_size"] else any_batch(target)
    return f"""
import onnxruntime as ort

PROVIDER = "{PROVIDERS[target.device.type]}"
{short}

def load(example):
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    if not ANY_BATCH:
        options.add_free_dimension_override_by_name("{BATCH}", BATCH_SIZE)
    {"" if on_cpu else "ort.preload_dlls()"}
    session = ort.InferenceSession(
        HERE / "{MODEL_FILE}",
        options,
        providers=[(PROVIDER, {read_facts(artifact).get("provider_options", {})!r})],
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
        # The trials of options go by their fastest call, which other builds leave undisturbed.
        parallel_builds=True,
        variant_for=variant_for,
        engine=ENGINE,
    )
)
