"""Test the variants and instruments that need an NVIDIA GPU."""

import itertools

import onnxruntime
import pytest
import torch
from photofinish.backends import tensor_rt, torch_tensor_rt
from photofinish.backends._common.cuda import capture
from photofinish.backends._quant.scaled_linear import Product
from transformers import ViTConfig, ViTModel

from photofinish.loading import libraries
from photofinish.request import Origin
from photofinish.results.ranking import why_unsound
from photofinish.results.schema import Limits
from photofinish.runs.export import export
from photofinish.runs.server import start_server
from photofinish.system.doctor import why_unavailable

pytestmark = pytest.mark.gpu
TENSORRT = [variant.name for variant in (*tensor_rt.VARIANTS, *torch_tensor_rt.VARIANTS)]
CUDA = {"devices": ("cuda",)}


def assert_digits_keep_their_f1(results, count):
    assert [why_unsound(row, Limits()) for row in results.rows] == [None] * count
    for row in results.rows:
        assert (row.device, row.quality.examples) == ("cuda", 500)
        assert row.quality.f1 > 0.97
        assert row.memory_mb.process_peak > 0


def test_pytorch_variants_keep_the_f1_of_digits(measure):
    names = "eager-*", "torchscript-*", "cudagraph-*", "compile-fp32", "compile-*16"
    results = measure("digits", *names, batch_sizes=(16,), examples="all", **CUDA)
    assert_digits_keep_their_f1(results, 10)
    assert results.rows[0].ran["tf32_convolutions"]
    assert all(row.ran["cuda_graph"] for row in results.rows if "compile" in row.backend)
    assert results.machines["m1"].gpu == torch.cuda.get_device_name()


def test_onnx_variants_keep_the_f1_of_digits(measure):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    results = measure("digits", "onnx-fp*", examples="all", **CUDA)
    assert_digits_keep_their_f1(results, 3)
    assert {row.ran["provider"] for row in results.rows[1:]} == {"CUDAExecutionProvider"}
    assert {(row.ran["cpu_nodes"], row.ran["cuda_graph"]) for row in results.rows[1:]} == {
        (0, True)
    }
    for row in results.rows[1:]:
        times_ms = {k: v for k, v in row.ran["option_trials_ms"].items() if isinstance(v, float)}
        assert {"defaults", "prefer_nhwc"} <= times_ms.keys()
        assert min(times_ms, key=times_ms.get) == (
            ", ".join(row.ran["provider_options"]) or "defaults"
        )


def test_an_onnx_export_runs_on_the_gpu_with_its_row_s_options(measure, server, tmp_path):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    results = measure("digits", "onnx-fp16", out=(out := tmp_path / "run.json"), **CUDA)
    row, origin = results.rows[1], Origin(results=results, path=out)
    assert export(row, origin, tmp_path / "deploy", False, server)["error_from_row"] < 0.01
    source = (tmp_path / "deploy/predict.py").read_text()
    assert f"(PROVIDER, {row.ran['provider_options']})" in source


@pytest.mark.parametrize("variant", ["compile-int8", "compile-fp8"])
def test_8_bit_products_keep_the_f1_of_a_transformer(measure, variant):
    if reason := why_unavailable(variant, "cuda"):
        pytest.skip(reason)
    results = measure("digits-vit", variant, batch_sizes=(1, 64), examples="all", **CUDA)
    assert [why_unsound(row, Limits()) for row in results.rows] == [None] * 4
    for row in results.rows[1::2]:
        assert (row.ran["quantized_ops"], row.ran["graphs"], row.ran["cuda_graph"]) == (8, 1, True)
        assert row.quality.f1 > 0.95
        assert 0.005 < row.quality.output_error < 0.1


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@torch.inference_mode()
def test_8_bit_products_take_any_count_of_rows(precision):
    if reason := why_unavailable(f"compile-{precision}", "cuda"):
        pytest.skip(reason)
    torch.manual_seed(0)
    for rows, width in itertools.product([1, 16, 17, 31, 33, 197, 1000], [16, 48, 768]):
        layer = torch.nn.Linear(width, 3 * width, device="cuda")
        x = torch.randn(rows, width, device="cuda")
        ours = Product([layer], float(x.abs().max()), precision)(x.half())
        assert (ours - layer(x)).norm() < 0.06 * layer(x).norm(), (rows, width)


@pytest.mark.parametrize("model", [":tiny_gpt2", ":torch_encoder"])
def test_other_kinds_of_transformer_run_in_8_bits(measure, model):
    row = measure(model, "compile-int8", **CUDA).rows[1]
    assert (row.status, row.reason) == ("ok", None)
    assert row.ran["quantized_ops"] >= 2


@pytest.mark.parametrize("model", ["digits", "digits-vit"])
@pytest.mark.parametrize("variant", TENSORRT)
def test_tensorrt_variants_keep_the_f1(measure, model, variant):
    if "not installed" in (why_unavailable(variant, "cuda") or ""):
        pytest.skip(f"the runtime of {variant} is not installed")
    results = measure(model, variant, batch_sizes=(1, 16), examples="all", **CUDA)
    assert [why_unsound(row, Limits()) for row in results.rows] == [None] * 4
    for row in results.rows[1::2]:
        assert row.ran["cuda_graph"]
        assert row.ran.get("engine_mb", 0) > 0 or row.ran["pytorch_share"] < 0.5
        assert (row.ran.get("quantized_ops", 0) > 0) == variant.endswith("int8")
        assert row.memory_mb.process_peak > 0


@pytest.mark.parametrize("variant", ["tensorrt-fp16", "torchtrt-fp16", "onnx-fp16"])
@pytest.mark.parametrize("model", [":tiny_bert", "lstm"])
def test_padded_text_and_recurrent_layers_run_outside_pytorch(measure, model, variant):
    if reason := why_unavailable(variant, "cuda"):
        pytest.skip(reason)
    row = measure(model, variant, **CUDA).rows[1]
    assert (row.status, row.reason) == ("ok", None)


def test_padded_text_survives_capture(measure):
    results = measure(":tiny_bert", "torchscript-fp16", "cudagraph-fp16", **CUDA)
    assert [(row.status, row.reason) for row in results.rows] == [("ok", None)] * 3


def test_cpu_rows_join_the_run_with_their_own_baseline(measure):
    options = {"devices": ("cuda", "cpu"), "include_transfers": True}
    rows = measure(":linear", "cudagraph-fp16", "dynamic-int8", **options).rows
    assert [(row.backend, row.device, row.status) for row in rows] == [
        ("eager-fp32", "cuda", "ok"),
        ("cudagraph-fp16", "cuda", "ok"),
        ("eager-fp32", "cpu", "ok"),
        ("dynamic-int8", "cpu", "ok"),
    ]
    assert [row.baseline_id for row in rows] == [rows[0].id] * 2 + [rows[2].id] * 2


def test_the_clock_waits_for_the_gpu(measure):
    """Twenty million cycles take over 5 ms on any GPU, but their launch takes microseconds."""
    (row,) = measure(":busy_on_gpu", "eager-fp32", **CUDA).rows
    assert min(min(samples) for samples in row.latency_ms.rounds) > 5


def test_memory_counts_the_capture_on_the_visible_gpu(measure, monkeypatch):
    """A CUDA graph allocates while it is captured, and its replays are too short to sample.

    NVML also ignores CUDA_VISIBLE_DEVICES, so an index would name the wrong GPU.
    """
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", str(torch.cuda.device_count() - 1))
    with start_server() as server:
        rows = measure(":temporary_of_64_mb", "cudagraph-fp16", via=server, **CUDA).rows
    for row in rows:
        assert row.memory_mb.max_allocated == pytest.approx(64, rel=0.05)
        assert 64 <= row.memory_mb.process_peak < 256


@torch.inference_mode()
def test_capture_gives_attention_no_mask_that_it_was_not_given(monkeypatch):
    """A mask that Transformers adds during capture moves attention to a slower kernel."""
    libraries.import_transformers()
    real, masks = torch.nn.functional.scaled_dot_product_attention, []

    def attention(*tensors, attn_mask=None, **options):
        if torch.cuda.is_current_stream_capturing():
            masks.append(attn_mask)
        return real(*tensors, attn_mask=attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    config = ViTConfig(hidden_size=64, num_hidden_layers=2, num_attention_heads=2, image_size=32)
    capture(ViTModel(config).eval().cuda(), {"pixels": torch.ones(2, 3, 32, 32, device="cuda")})
    assert masks == [None, None]
