"""Test that each backend runs what its name says, or says why it cannot."""

import dataclasses
import platform
import re
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from photofinish.backends import dynamic_int8, eager, onnx_runtime, open_vino, torch_compile
from photofinish.backends._common.artifacts import outputs_match
from photofinish.backends._torch.modules import tf32_facts
from transformers import ViTConfig, ViTModel

from photofinish import Target, Unavailable
from photofinish.loading.libraries import import_transformers
from photofinish.system.machine import cpu_flags


def states(results):
    return {(row.backend, row.batch_size): (row.status, row.reason) for row in results.rows}


def assert_all_ok(results):
    assert set(states(results).values()) == {("ok", None)}, states(results)


def test_cpu_variants_keep_the_f1_of_digits(measure):
    names = "eager-*", "torchscript-*", "dynamic-int8", "onnx-fp32", "onnx-int8", "compile-fp32"
    results = measure("digits", *names, batch_sizes=(16,), examples="all")
    assert_all_ok(results)
    rows = {row.backend: row for row in results.rows}
    assert len(rows) == 9
    for row in rows.values():
        assert row.quality.examples == 500
        assert row.quality.f1 > 0.97
        assert row.throughput == pytest.approx(16e3 / row.latency_ms.median, rel=1e-3)
    assert rows["eager-fp16"].ran["folded_batch_norms"] == 3
    assert rows["eager-fp16"].quality.output_error > 10 * rows["onnx-fp32"].quality.output_error
    assert rows["onnx-int8"].ran["quantized_ops"] == 3
    assert rows["onnx-int8"].ran["provider"] == "CPUExecutionProvider"
    assert rows["compile-fp32"].ran["graphs"] == 1


def test_defaults_leave_out_what_is_unlikely_to_win(measure):
    usual = {"eager-fp32", "torchscript-fp32", "onnx-fp32", "onnx-int8", "openvino-fp32"}
    usual |= {"eager-bf16", "openvino-bf16"} if {"avx512_bf16", "bf16"} & {*cpu_flags()} else set()
    assert {row.backend for row in measure("digits").rows} == usual | {"openvino-int8"}
    assert {row.backend for row in measure(":linear").rows} == usual | {"dynamic-int8"}


@pytest.mark.quick
def test_a_gpu_that_is_not_there_gives_unavailable_rows(measure):
    """A runtime that falls back to the CPU would give CPU times under a GPU's name."""
    results = measure(":linear", "onnx-fp32", "cudagraph-fp16", devices=("cuda:63",))
    assert [row.status for row in results.rows] == ["unavailable"] * 3
    assert all("GPU" in row.reason or "CUDA" in row.reason for row in results.rows)
    assert all(row.latency_ms is None for row in results.rows)


def test_without_a_gpu_every_gpu_variant_is_unavailable_before_any_build(measure):
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    names = "tensorrt-*", "torchtrt-*", "cudagraph-*", "compile-int8", "compile-fp8"
    _, *rows = measure(":linear", *names, devices=("auto",)).rows
    assert len(rows) == 12
    for row in rows:
        assert (row.status, row.build_s, row.params["calibration"]) == ("unavailable", None, None)
        assert re.fullmatch(
            "it runs on cuda only, and .*(no NVIDIA GPU|no CUDA support)", row.reason
        )


def test_dynamic_int8_takes_a_layer_that_is_called_by_keyword(measure):
    assert measure(":one_fragile_layer", "dynamic-int8").rows[1].ran["quantized_ops"] == 8


@pytest.mark.filterwarnings("ignore")
def test_onnx_runtime_may_not_answer_a_request_for_cuda_with_a_cpu_session(tmp_path):
    """ONNX Runtime silently uses the CPU when its CUDA provider cannot load."""
    torch.onnx.export(torch.nn.ReLU(), (torch.ones(1),), tmp_path / "m.onnx", dynamo=False)
    target = Target(
        variant=onnx_runtime.VARIANTS[0],
        device=torch.device("cuda:63"),
        batch_size=1,
        threads=1,
        example={},
    )
    with pytest.raises(Unavailable, match="would run on the CPU"):
        onnx_runtime.open_session(tmp_path / "m.onnx", target, onnxruntime.SessionOptions())


def test_onnx_int8_is_refused_on_a_gpu_before_anything_is_built():
    int8 = next(each for each in onnx_runtime.VARIANTS if each.name == "onnx-int8")
    assert "use tensorrt-int8" in onnx_runtime.unavailable(int8, "cuda")
    assert onnx_runtime.unavailable(int8, "cpu") is None


def test_a_gpu_that_onnx_runtime_has_no_code_for_is_unavailable(monkeypatch):
    """The probe runs on the CPU here, and then meets the error that CUDA gives on such a GPU."""
    target = SimpleNamespace(device=torch.device("cpu"))
    onnx_runtime.check_kernels_launch(target)

    def run(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run)
    with pytest.raises(Unavailable, match="has no code for this GPU; install"):
        onnx_runtime.check_kernels_launch(target)


@pytest.mark.parametrize(("version", "refused"), [("2025.2.0", True), ("2026.5.1", False)])
def test_openvino_is_not_loaded_beside_telemetry_that_ignores_the_opt_out(
    tmp_path, monkeypatch, version, refused
):
    pytest.importorskip("openvino", reason="OpenVINO is not installed")
    (info := tmp_path / f"openvino_telemetry-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: openvino-telemetry\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert ("usage data" in str(open_vino.unavailable(open_vino.VARIANTS[0], "cpu"))) is refused


def test_dynamic_int8_is_unavailable_in_a_pytorch_without_quantized_tensors(monkeypatch):
    assert dynamic_int8.unavailable(dynamic_int8.VARIANTS[0], "cpu") is None
    monkeypatch.delattr(torch, "quantize_per_channel")
    assert "use onnx-int8" in dynamic_int8.unavailable(dynamic_int8.VARIANTS[0], "cpu")


@pytest.mark.parametrize("fill", [-1e9, -torch.inf])
@pytest.mark.parametrize(("factor", "same"), [(1 + 1e-6, True), (0.2, False)])
def test_a_rewrite_is_judged_by_the_values_that_are_not_masked(fill, factor, same):
    scores, mask = torch.arange(12.0).view(3, 4), torch.eye(3, 4).bool()
    ours, theirs = ((scores * each).masked_fill(mask, fill) for each in (factor, 1))
    assert outputs_match(lambda: [ours], lambda: [theirs]) is same


@pytest.mark.parametrize(("capability", "tf32"), [((7, 5), False), ((8, 0), True)])
def test_only_a_gpu_from_ampere_on_is_said_to_use_tf32(monkeypatch, capability, tf32):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    facts = tf32_facts(SimpleNamespace(variant=eager.VARIANTS[0], device=torch.device("cuda:0")))
    assert (facts["tf32"], facts["tf32_convolutions"]) == (tf32, tf32)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="ARM has FP16 convolutions")
def test_onnx_fp16_is_unavailable_where_fp32_kernels_would_run_it(measure):
    """On x86, ONNX Runtime runs an FP16 convolution in FP32 between two casts."""
    row = measure(":convolutions_only", "onnx-fp16").rows[1]
    assert (row.status, row.latency_ms) == ("unavailable", None)
    assert "runs none of this model's convolutions or matrix products in FP16" in row.reason


@pytest.mark.quick
def test_a_trace_that_only_suits_full_masks_is_wrong(measure):
    """A trace keeps the branch that unpadded examples took, so the check must add padded ones."""
    baseline, traced = measure(":branches_on_mask", "torchscript-fp32").rows
    assert (baseline.status, traced.status) == ("ok", "wrong")
    assert traced.quality.agreement == 1
    assert traced.latency_ms.median > 0


def test_named_inputs_reach_their_own_arguments(measure, monkeypatch, request):
    """Passed by position, a tokenizer's mask and segment ids would take each other's place."""
    monkeypatch.syspath_prepend(request.path.parent / "plugins")
    import own_models

    from photofinish.loading.modules import Flat

    module = own_models.tiny_bert().module.eval()
    inputs = own_models.tokenize(["a short one", "and one that is a little longer"])
    by_name = module(**inputs).logits
    assert not torch.allclose(module(*inputs.values()).logits, by_name)
    assert torch.equal(Flat(module, list(inputs))(*inputs.values())[0], by_name)
    assert_all_ok(measure(":tiny_bert", "torchscript-fp32", "onnx-fp32"))


def test_a_transformer_is_quantized_dynamically_and_sets_no_examples_aside(measure):
    row = measure(":tiny_bert", "onnx-int8").rows[1]
    assert (row.status, row.ran["quantization"], row.params["calibration"]) == (
        "ok",
        "dynamic",
        None,
    )
    assert row.ran["quantized_share"] > 0.9


@pytest.mark.quick
def test_fp16_overflow_is_wrong_and_earns_no_accuracy(measure):
    """Values above 65,504 become NaN in FP16, and an argmax would read that as class 0."""
    row = measure(":overflows_fp16", "eager-fp16").rows[1]
    assert row.status == "wrong"
    assert "non-finite" in row.reason
    assert row.quality.accuracy == 0


def test_dynamic_int8_converts_gpt2_and_refuses_plain_convolutions(measure):
    """PyTorch's own quantizer skips both kinds of layer, leaving an FP32 model named INT8."""
    gpt2 = measure(":tiny_gpt2", "dynamic-int8").rows[1]
    assert (gpt2.status, gpt2.ran["quantized_ops"], gpt2.ran["quantized_share"]) == ("ok", 4, 1)
    assert measure(":convolutions_only", "dynamic-int8").rows[1].status == "unavailable"
    digits = measure("digits", "dynamic-int8").rows[1]
    share = 2560 / (2560 + 9 * (16 + 16 * 32 + 32 * 64))
    assert digits.ran["quantized_share"] == pytest.approx(share, abs=1e-4)


def test_quality_is_scored_at_each_batch_size(measure):
    """Dynamic INT8 has one scale for a batch, so an outlier harms the examples beside it."""
    results = measure(
        ":outlier_among_batch_mates", "dynamic-int8", batch_sizes=(1, 64), examples=64
    )
    alone, together = (row.quality.output_error for row in results.rows if not row.is_baseline)
    assert together > 3 * alone


def test_each_batch_size_is_compiled_in_a_process_of_its_own(measure):
    """In one process the graphs would add up, and after eight torch.compile would run eagerly."""
    results = measure(":linear", "compile-fp32", batch_sizes=(1, 2))
    assert_all_ok(results)
    assert [row.ran["graphs"] for row in results.rows if not row.is_baseline] == [1, 1]


def test_without_a_compiler_compile_is_unavailable(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    assert "install g++" in torch_compile.unavailable(torch_compile.VARIANTS[0], "cpu")


def test_a_fixed_shape_export_scores_every_example(measure):
    """At batch 64, the last 6 of 70 examples must neither raise an error nor be dropped."""
    results = measure(
        ":fixed_shape", "torchscript-fp32", "onnx-fp32", batch_sizes=(64,), examples="all"
    )
    assert_all_ok(results)
    assert results.rows[2].ran["fixed_batch_size"] == 64
    assert {(row.quality.examples, row.quality.agreement) for row in results.rows} == {(70, 1)}


def test_structured_outputs_run_and_their_logits_are_scored(measure):
    """Tracers reject a model that returns a dict or a dataclass unless it is wrapped."""
    expected = measure(":returns_tensor", "eager-fp32").rows[0].quality
    for model in (":returns_dict", ":returns_dataclass"):
        results = measure(model, "torchscript-fp32", "onnx-fp32")
        assert_all_ok(results)
        for quality in (row.quality for row in results.rows):
            # The hidden state is a further output, which the plain model does not have.
            assert quality.further_error < 1e-5
            assert quality.further_cosine == pytest.approx(1)
            alone = {"output_error": 0, "further_error": None, "further_cosine": None}
            assert dataclasses.replace(quality, **alone) == expected


def test_an_lstm_exported_for_batch_1_also_runs_at_16(measure):
    """The exporter tends to write the example's batch size into an LSTM's initial state."""
    results = measure("rnn", "onnx-fp32", batch_sizes=(1, 16))
    assert_all_ok(results)
    assert results.rows[-1].build_s >= results.rows[1].build_s > 0
    assert results.rows[-1].build_cached
    assert results.rows[-1].model == "lstm"


def test_tracing_gives_attention_no_mask_that_it_was_not_given():
    """A needless mask moves attention to a slower kernel. `test_gpu.py` covers CUDA graphs."""
    import_transformers()
    config = ViTConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    program = torch.export.export(ViTModel(config).eval(), (torch.ones(1, 3, 32, 32),))
    (attention,) = (node for node in program.graph.nodes if "scaled_dot" in str(node.target))
    assert attention.args[3:4] in ((), (None,))


def test_rewrites_that_would_change_a_model_are_left_out(measure):
    row = measure(":reuses_and_views", "torchscript-fp32").rows[1]
    assert (row.status, row.ran["folded_batch_norms"], row.ran["channels_last"]) == ("ok", 0, False)


def test_the_examples_in_the_docs_run(measure):
    results = measure("wine", "exported-fp32", examples="all")
    assert_all_ok(results)
    assert results.rows[1].quality.f1 > 0.9
