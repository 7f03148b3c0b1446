"""Test the export of ONNX graphs and the rewrites that are applied to them."""

import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
import pytest
import torch
from photofinish.backends import onnx_runtime, tensor_rt
from photofinish.backends._common.artifacts import read_facts
from photofinish.backends._onnx import graphs
from photofinish.backends._onnx.dynamic_int8 import dynamic_int8_graph
from photofinish.backends._onnx.export import export
from photofinish.backends._onnx.graphs import runner
from torch import nn

from photofinish.errors import RowFailure, one_line
from photofinish.quality.distances import output_error

pytestmark = pytest.mark.filterwarnings("ignore")


def error(build, graph):
    """Return a graph's output error. ONNX Runtime's fusions stay off: they can crash on FP16."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    inputs = build.batch(32)
    expected = build.module()(*inputs.values())[0].numpy()
    return output_error(runner(graph, options)(inputs)[0], expected)


@pytest.mark.parametrize(("model", "layers"), [(":tiny_bert", 1), ("digits-vit", 2)])
def test_a_transformer_runs_on_fused_kernels_and_narrows_to_its_class_token(measure, model, layers):
    row = measure(model, "onnx-fp32", examples=64).rows[1]
    assert (row.status, row.ran["narrowed_products"]) == ("ok", 3)
    fused = row.ran["fused"]
    assert fused["MultiHeadAttention"] == layers
    assert fused.get("Gelu", 0) + fused.get("BiasGelu", 0) == layers


@pytest.mark.parametrize("model", [":tiny_bert", ":tiny_gpt2", ":torch_encoder"])
def test_fused_attention_keeps_masks_right_in_fp16_too(build_context, model):
    """The three models have padded, causal and no masks. The CUDA provider gets this graph."""
    build, target = build_context(model, "onnx-fp16")
    graph = onnx_runtime.graph_for(build, target)
    operators = [node.op_type for node in onnx.load(graph / "model.onnx").graph.node]
    assert ("MultiHeadAttention" in operators, "Softmax" in operators) == (True, False)
    assert 1e-5 < error(build, graph) < 0.01


def test_reading_one_feature_is_not_taken_for_reading_one_token(build_context):
    build, target = build_context(":reads_one_feature", "onnx-fp32")
    graph = export(build, target)
    assert read_facts(graph)["narrowed_products"] == 0
    assert error(build, graph) < 1e-5


@pytest.mark.slow
def test_a_model_over_2_gb_runs_from_external_data(build_context, monkeypatch, tmp_path, request):
    """Protocol buffers cannot hold more than 2 GB, so the weights need a file of their own."""
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    monkeypatch.setenv("PHOTOFINISH_CACHE", str(tmp_path / "cache"))
    build, target = build_context(":embedding_of_2_gb", "onnx-fp32")
    inputs = build.batch(16)
    expected = build.module()(*inputs.values())[0]
    artifact = onnx_runtime.build(build, target)
    torch.testing.assert_close(onnx_runtime.load(artifact, target).function(inputs)[0], expected)
    assert (export(build, target) / "model.onnx.data").stat().st_size > 2**31


def test_every_rewrite_reads_and_writes_external_data(build_context, monkeypatch, tmp_path):
    """Weights above 2 GB need their own file. The limit is lowered here to save minutes."""
    monkeypatch.setenv("PHOTOFINISH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(graphs, "MAX_INLINE_BYTES", 0)
    for variant in ("onnx-fp16", "onnx-int8", "tensorrt-int8"):
        build, target = build_context(":tiny_bert", variant)
        graph_for = tensor_rt.graph_for if "tensorrt" in variant else onnx_runtime.graph_for
        graph = graph_for(build, target)
        assert (graph / "model.onnx.data").stat().st_size > 8000
        assert error(build, graph) < 0.3


class Formula(nn.Module):
    """Applies a function to its input, a square linear layer and a stack of two matrices."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.layer = function, nn.Linear(16, 16)
        self.stack = nn.Parameter(torch.randn(2, 8, 8))

    def forward(self, x):
        return self.function(x, self.layer, self.stack)


@pytest.fixture
def exported(tmp_path):
    """Return a function that exports a `Formula`, and gives a minimal build and the folder."""

    def cached(name, make, **key):
        make(folder := Path(tempfile.mkdtemp(dir=tmp_path)))
        return folder

    def exported(function, **attributes):
        module = Formula(function).eval()
        vars(module).update(attributes)
        build = SimpleNamespace(onnx=False, fixed_batch_size=None, cached=cached)
        build.module, build.max_calibration_error = lambda: module, None
        build.batch = lambda size: {"x": torch.randn(size, 16)}
        target = SimpleNamespace(batch_size=4, free_axes=(), varying_outputs=False)
        return build, export(build, target)

    with torch.no_grad():
        yield exported


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ["output_0", "output_1", "output_2", "output_3"]),
        (
            {"output_names": ["box", "box", "x", "layer.bias"]},
            ["box", "box_1", "x_2", "layer.bias"],
        ),
    ],
)
def test_each_output_has_its_own_name_in_every_precision(exported, given, expected):
    def outputs(x, layer, _):
        hidden = layer(x)
        return hidden, hidden, x, hidden.relu()

    build, graph = exported(outputs, **given)
    inputs = build.batch(5)
    for folder, tolerance in ((graph, 1e-5), (dynamic_int8_graph(build, graph), 0.1)):
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        assert [each.name for each in session.get_outputs()] == expected
        found = session.run(expected, {"x": inputs["x"].numpy()})
        for ours, theirs in zip(found, build.module()(inputs["x"]), strict=True):
            assert output_error(ours, theirs.numpy()) < tolerance


@pytest.mark.parametrize(
    ("function", "share"),
    [
        (lambda x, layer, stack: ((layer(x).view(-1, 2, 1, 8) @ stack).flatten(1),), 256 / 384),
        (lambda x, layer, _: (layer(layer(x).tanh()),), 1),
    ],
    ids=["a stack of matrices", "a layer that is used twice"],
)
def test_dynamic_int8_quantizes_just_the_weights_that_are_matrices(exported, function, share):
    build, graph = exported(function)
    quantized = dynamic_int8_graph(build, graph)
    assert read_facts(quantized)["quantized_share"] == pytest.approx(share, abs=1e-4)
    assert 1e-4 < error(build, quantized) < 0.05


@pytest.mark.parametrize(
    ("function", "fixed_batch_size"),
    [
        (lambda x, layer, _: (layer(x).masked_fill(x < 0, -torch.inf),), None),
        (lambda x, layer, _: (layer(x.mul_(2)),), None),
        (lambda x, layer, _: (layer(nn.functional.dropout(x)),), 4),
    ],
    ids=["minus infinity", "changes its input", "random"],
)
def test_an_unusual_model_exports_at_the_first_attempt(exported, function, fixed_batch_size):
    build, graph = exported(function)
    facts = read_facts(graph)
    assert (facts["exporter"], facts["fixed_batch_size"]) == ("torchscript", fixed_batch_size)
    assert runner(graph)(build.batch(4))[0].shape == (4, 16)


def test_a_failed_export_names_the_operator_for_each_exporter(exported):
    with pytest.raises(RowFailure, match=r"torchscript exporter: .*i0.*dynamo exporter: .*i0"):
        exported(lambda x, layer, _: (torch.i0(layer(x)),))


def test_a_long_error_keeps_its_cause_wherever_that_stands():
    advice = "Please file a report. " * 40
    wrapped = RuntimeError(f"The export failed. {advice}")
    wrapped.__cause__ = KeyError("the cause")
    for error in (wrapped, ValueError(f"{advice} the cause"), ValueError(f"the cause {advice}")):
        assert "the cause" in one_line(error, 120)
        assert len(one_line(error, 120)) <= 120
