import shutil

import onnx
import onnxruntime
import pytest
import torch
from photofinish.backends import _onnx_graphs, onnx_runtime, tensor_rt
from photofinish.backends._artifacts import read_facts
from photofinish.backends._onnx_export import export
from photofinish.backends._onnx_graphs import runner

from photofinish.inference.distances import output_error

pytestmark = pytest.mark.filterwarnings("ignore")


def error(build, graph):
    """Unoptimized: with a free batch size, ONNX Runtime's fusions can crash on FP16 on a CPU."""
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
def test_fused_attention_keeps_masks_right_in_fp16_too(materials, model):
    """Padded, causal and absent masks. The CUDA provider is given this graph."""
    build, target = materials(model, "onnx-fp16")
    graph = onnx_runtime.graph_for(build, target)
    operators = [node.op_type for node in onnx.load(graph / "model.onnx").graph.node]
    assert ("MultiHeadAttention" in operators, "Softmax" in operators) == (True, False)
    assert 1e-5 < error(build, graph) < 0.01


def test_reading_one_feature_is_not_taken_for_reading_one_token(materials):
    build, target = materials(":reads_one_feature", "onnx-fp32")
    graph = export(build, target)
    assert read_facts(graph)["narrowed_products"] == 0
    assert error(build, graph) < 1e-5


def test_a_model_over_2_gb_runs_from_external_data(materials, monkeypatch, tmp_path, request):
    """Trap 19."""
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    monkeypatch.setenv("PHOTOFINISH_CACHE", str(tmp_path / "cache"))
    build, target = materials(":embedding_of_2_gb", "onnx-fp32")
    inputs = build.batch(16)
    expected = build.module()(*inputs.values())[0]
    artifact = onnx_runtime.build(build, target)
    torch.testing.assert_close(onnx_runtime.load(artifact, target).function(inputs)[0], expected)
    assert (export(build, target) / "model.onnx.data").stat().st_size > 2**31


def test_every_rewrite_reads_and_writes_external_data(materials, monkeypatch, tmp_path):
    """Trap 19 at a small size, since gigabytes take minutes."""
    monkeypatch.setenv("PHOTOFINISH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_onnx_graphs, "MOST_INLINE_BYTES", 0)
    for variant in ("onnx-fp16", "onnx-int8", "tensorrt-int8"):
        build, target = materials(":tiny_bert", variant)
        graph_for = tensor_rt.graph_for if "tensorrt" in variant else onnx_runtime.graph_for
        graph = graph_for(build, target)
        assert (graph / "model.onnx.data").stat().st_size > 8000
        assert error(build, graph) < 0.3
