"""Test TensorRT and Torch-TensorRT as far as no GPU is needed. `test_gpu.py` has the rest."""

import importlib
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from encoders import save_encoder, texts
from photofinish.backends import tensor_rt, torch_tensor_rt
from photofinish.backends._common.artifacts import read_facts
from photofinish.backends._common.cuda import buffers_like

from photofinish import Unavailable
from photofinish.quality.distances import output_error
from photofinish.system import packages

pytestmark = pytest.mark.filterwarnings("ignore")
RTX_4090, T4 = (8, 9), (7, 5)
ERRORS = {"fp32": (0, 1e-5), "fp16": (1e-5, 0.01), "int8": (0.002, 0.2)}
# These operators multiply by weights. BERT has six in its one layer and two in its head.
PRODUCTS = {"digits": {"Conv": 3, "Gemm": 1}, ":tiny_bert": {"MatMul": 6, "Gemm": 2}}


@pytest.fixture
def rtx():
    return pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX is not installed").__name__


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("model", PRODUCTS)
def test_engines_build_from_graphs_that_give_the_right_numbers(
    build_context, rtx, tmp_path, model, precision
):
    build, target = build_context(model, f"tensorrt-{precision}")
    graph = tensor_rt.graph_for(build, target)
    tensor_rt.build_engine(rtx, graph, target, RTX_4090, tmp_path)
    facts = read_facts(tmp_path)
    size_mb = (tmp_path / tensor_rt.ENGINE_FILE).stat().st_size / 2**20
    assert facts["engine_mb"] == pytest.approx(size_mb, abs=0.001)
    assert (facts["runtime"], facts["cuda_graph"]) == ("TensorRT-RTX", True)
    assert facts["tf32"] == (precision == "fp32")
    assert facts["outputs"] == [each.name for each in onnx.load(graph / "model.onnx").graph.output]
    assert facts["operators"][precision].keys() >= PRODUCTS[model].keys()
    for other in facts["operators"].keys() - {precision, "fp16"}:
        assert facts["operators"][other].keys().isdisjoint({"Conv", "MatMul", "Gemm"})

    onnx.checker.check_model(graph / "model.onnx", full_check=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(graph / "model.onnx", options)
    inputs = build.batch(64)
    (ours,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    min_error, max_error = ERRORS[precision]
    assert min_error <= output_error(ours, build.module()(*inputs.values())[0].numpy()) < max_error


@pytest.mark.parametrize("model", ["digits", "digits-vit", ":residual"])
def test_every_product_with_weights_in_the_int8_graph_is_quantized(build_context, model):
    build, target = build_context(model, "tensorrt-int8")
    graph = onnx.load(tensor_rt.graph_for(build, target) / "model.onnx").graph
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    made_by = {node.output[0]: node for node in graph.node}
    quantized = 0
    for node in (node for node in graph.node if node.op_type in ("Conv", "MatMul", "Gemm")):
        assert node.input[1] not in weights
        data, weight = (made_by[name] for name in node.input[:2])
        if weight.op_type == "DequantizeLinear":
            integers, scales, zeros = (weights[name] for name in weight.input)
            assert (integers.dtype, scales.dtype, zeros.any()) == (np.int8, np.float16, False)
            channels = np.moveaxis(integers, weight.attribute[0].i, 0).reshape(len(scales), -1)
            assert np.abs(channels).max(axis=1).min() >= 126
            assert made_by[data.input[0]].op_type == "QuantizeLinear"
            quantized += 1
    layers = (torch.nn.Linear, torch.nn.Conv2d)
    assert quantized == sum(isinstance(each, layers) for each in build.module().modules())


def test_texts_of_different_lengths_get_a_profile_for_each_bucket(build_context, rtx, tmp_path):
    save_encoder(tmp_path / "model")
    (data := tmp_path / "texts.csv").write_text("\n".join(["text", *texts(32)]))
    build, target = build_context(str(tmp_path / "model"), "tensorrt-fp32", 2, data=str(data))
    graph = tensor_rt.graph_for(build, target)
    tensor_rt.build_engine(rtx, graph, target, RTX_4090, tmp_path)
    shapes = [list(each["input_ids"].shape) for each in target.buckets]
    assert read_facts(tmp_path)["profiles"] == shapes
    assert len(shapes) > 1
    session = onnxruntime.InferenceSession(graph / "model.onnx")
    for batch in target.buckets:
        (ours,) = session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})
        assert ours == pytest.approx(build.module()(*batch.values())[0].numpy(), abs=1e-4)


def test_an_engine_for_a_gpu_before_ampere_claims_no_tf32(build_context, rtx, tmp_path):
    build, target = build_context(":convolutions_only", "tensorrt-fp32")
    tensor_rt.build_engine(rtx, tensor_rt.graph_for(build, target), target, T4, tmp_path)
    assert read_facts(tmp_path)["tf32"] is False


def test_a_recurrent_model_is_not_captured_and_an_h100_is_no_rtx_target(
    build_context, rtx, tmp_path
):
    build, target = build_context("lstm", "tensorrt-fp32", examples=2)
    graph = tensor_rt.graph_for(build, target)
    with pytest.raises(Unavailable, match=r"capability 9\.0.*setup\.sh tensorrt"):
        tensor_rt.build_engine(rtx, graph, target, (9, 0), tmp_path)
    tensor_rt.build_engine(rtx, graph, target, RTX_4090, tmp_path)
    assert not read_facts(tmp_path)["cuda_graph"]


@pytest.mark.parametrize(("model", "layers"), [("digits", 2), (":tiny_bert", 8)])
def test_modelopt_exports_the_shared_calibration_as_quantize_operators(
    build_context, model, layers
):
    pytest.importorskip("modelopt", reason="nvidia-modelopt is not installed")
    build, target = build_context(model, "torchtrt-int8")
    module, facts = torch_tensor_rt.prepared_module(build, target)
    tensors = list(buffers_like(target.example, torch.float16).values())
    program = torch_tensor_rt.exported(module, tensors, "int8")
    operators = [node for node in program.graph.nodes if "tensorrt.quantize_op" in str(node.target)]
    assert len(operators) == 2 * facts["quantized_ops"] > 0
    assert facts["quantized_ops"] + len(facts.get("float_layers", ())) <= layers + 1
    ours, theirs = program.module()(*tensors)[0], build.module()(*target.example.values())[0]
    assert ours.dtype == torch.float16
    assert 0.002 < output_error(ours.float().numpy(), theirs.numpy()) < 0.25


def test_a_model_that_torch_tensorrt_hands_back_unconverted_is_unavailable():
    untouched = torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(1, 2))
    with pytest.raises(Unavailable, match="PyTorch would run it"):
        torch_tensor_rt.partition_facts(untouched, 1)


def test_a_build_that_dies_leaves_the_last_whole_timing_cache(tmp_path):
    file = tmp_path / "kernels.timings"
    with torch_tensor_rt.working_copy(file) as copy:
        copy.write_text("whole")
    with pytest.raises(KeyboardInterrupt), torch_tensor_rt.working_copy(file) as copy:
        copy.write_text("ha")
        raise KeyboardInterrupt
    with torch_tensor_rt.working_copy(file) as copy:
        assert copy.read_text() == "whole"


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "captured"),
    [
        (lambda x: torch.where(x > 0, x, 0)[x.argmax(1)].split(2, 1)[0] * x.shape[0], True),
        (lambda x: x.nonzero().sum(), False),
        (lambda x: torch.where(x > 0)[0].sum(), False),
        (lambda x: x[x > 0].sum(), False),
        (lambda x: torchvision.ops.nms(x, x[:, 0], 0.5).sum(), False),
    ],
)
def test_torch_tensorrt_captures_no_model_whose_sizes_depend_on_values(function, captured):
    module, example = Calls(function), (torch.rand(4, 4),)
    program = torch_tensor_rt.exported(module, example, "fp32")
    assert torch_tensor_rt.program_can_be_captured(program) is captured
    assert torch_tensor_rt.trace_can_be_captured(torch.jit.trace(module, example)) is captured


def test_a_module_that_is_not_captured_still_gets_its_inputs_by_name_and_in_its_type():
    example = {"table": torch.eye(2), "ids": torch.tensor([1])}
    function = torch_tensor_rt.as_function(lambda t, i: t[i], example, torch.float16, False)
    (output,) = function(dict(reversed(example.items())))
    assert (output.dtype, output.tolist()) == (torch.float16, [[0, 1]])


@pytest.mark.parametrize(
    ("distribution", "source", "expected"),
    [
        ("tensorrt-cu13 10.3", "__version__ = '10.3.0'", "TensorRT 10.3.0 is older than 11"),
        ("tensorrt-cu13 11.1", "import no_such_libs", "does not load .*no_such_libs"),
        ("tensorrt-cu12 11.1", "", "is for CUDA 12 and PyTorch for CUDA 13"),
        ("torch-tensorrt 2.2", "", r"torch-tensorrt 2.2 needs torch<2.3, and 2\.\d+"),
    ],
)
def test_a_mismatched_installation_is_named_with_its_cure(
    tmp_path, monkeypatch, request, distribution, source, expected
):
    if packages.versions().keys() & {"tensorrt-cu13", "torch-tensorrt"}:
        pytest.skip("a real TensorRT is installed")
    name, version = distribution.split()
    module = name.replace("-", "_").partition("_cu")[0]
    (tmp_path / f"{module}.py").write_text(source)
    (info := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\nRequires-Dist: torch<2.3\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    request.addfinalizer(packages.versions.cache_clear)
    request.addfinalizer(lambda: sys.modules.pop(module, None))
    packages.versions.cache_clear()
    importlib.invalidate_caches()
    backend = tensor_rt if module == "tensorrt" else torch_tensor_rt
    with pytest.raises(Unavailable, match=f"{expected}.*bash scripts/setup.sh tensorrt"):
        raise Unavailable(backend.unavailable(backend.VARIANTS[0], "cuda"))
