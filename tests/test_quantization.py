"""Test calibration and the 8-bit layers and graphs."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from photofinish.backends import dynamic_int8
from photofinish.backends._common.artifacts import read_facts, write_facts
from photofinish.backends._onnx.graphs import load
from photofinish.backends._onnx.precision import fp16_graph, quantized_share
from photofinish.backends._onnx.qdq import _round_windows
from photofinish.backends._quant import calibration, scaled_linear, settings
from photofinish.backends._quant.trials import Reference, Trial
from photofinish.backends._torch.modules import load_module
from scipy import stats

from photofinish import Unavailable
from photofinish.quality.distances import output_error
from photofinish.system.machine import cpu_flags

pytestmark = pytest.mark.filterwarnings("ignore")


def observed(*batches):
    return calibration.observe(lambda: (("x", torch.tensor(each)) for each in batches))["x"]


@pytest.mark.quick
def test_each_method_clips_where_its_definition_says():
    normal = np.random.default_rng(0).normal(size=10**6).astype(np.float32)
    found = observed(normal, np.zeros(10**6, np.float32), np.float32([-9, 40]))
    assert found.bounds("min-max") == (-9, 40)
    assert found.limit("percentile") == pytest.approx(stats.halfnorm.ppf(0.99999), rel=0.05)
    assert stats.halfnorm.ppf(0.99) < found.limit("entropy") < 8
    assert observed(np.abs(normal)).bounds("entropy")[0] == 0
    assert observed(np.linspace(0, 5, 10**5)).limit("entropy") == pytest.approx(5)
    assert observed(np.zeros(3)).limit("entropy") > 0
    with pytest.raises(Unavailable, match="not finite"):
        observed(np.float32([1, np.inf]))


def test_without_real_data_half_the_layers_stay_quantized_though_each_tensor_holds_two():
    inputs = {str(i): observed(np.float32([1, 1, 1, 10 * (i % 2) + i + 2])) for i in range(17)}
    needs = [frozenset({str(i), str(i + 1)}) for i in range(16)]

    def run(setting, count):
        return Trial(100 / 2 ** len(setting.float_tensors))

    quantizer = settings.Quantizer(inputs=inputs, needs=needs, work={}, run=run)
    setting, _ = settings.choose(
        SimpleNamespace(max_calibration_error=None), quantizer, ["min-max"]
    )
    assert sum(setting.float_tensors.isdisjoint(each) for each in needs) == 8


@pytest.mark.parametrize("fill", [-1e9, -np.inf])
def test_masked_outputs_do_not_count_in_a_trial_s_error(fill):
    scores = np.random.default_rng(0).normal(size=(400, 6))
    mask = np.random.default_rng(1).random(scores.shape) < 0.3
    outputs = [np.where(mask, fill, scores)]
    reference = Reference(batches=[{"x": scores}], outputs=outputs, skips_padding=True)
    trial = reference.trial(lambda batch: np.where(mask, fill, scores + 0.05))
    assert trial.error == pytest.approx(0.05, rel=0.1)


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (8, 32, 1, 1)])
def test_rounding_keeps_the_sum_of_each_window(shape):
    weight = np.random.default_rng(0).normal(scale=30, size=shape)
    lost = (weight - (rounded := _round_windows(weight))).reshape(-1, 9 if shape[2] > 1 else 32)
    assert np.array_equal(rounded, np.round(rounded))
    assert np.abs(lost).max() < 1
    assert np.abs(lost.sum(axis=1)).max() <= 0.5


def test_the_method_can_be_forced_and_is_then_a_parameter_of_the_rows(measure):
    best = measure("digits", "onnx-int8").rows[1]
    forced = measure("digits", "onnx-int8", calibration_methods=("entropy",)).rows[1]
    assert (best.ran["settings_tried"], "calibration_methods" in best.params) == (3, False)
    assert (forced.ran["calibration"], forced.params["calibration_methods"]) == (
        "entropy",
        ["entropy"],
    )
    assert 0.8 * best.ran["calibration_error"] <= forced.ran["calibration_error"]


def test_the_choice_does_not_depend_on_the_scored_examples(build_context, monkeypatch, tmp_path):
    chosen = []
    for model in ("one_fragile_layer", "one_fragile_layer_on_huge_examples"):
        monkeypatch.setenv("PHOTOFINISH_CACHE", str(tmp_path / model))
        build, target = build_context(f":{model}", "compile-int8")
        chosen.append(load_module(scaled_linear.build_scaled(build, target), target)[1])
    assert chosen[0] == chosen[1]


def test_a_fragile_layer_stays_in_floating_point(build_context):
    build, target = build_context(":one_fragile_layer", "compile-int8")
    tuned, facts = load_module(scaled_linear.build_scaled(build, target), target)
    floating = [i for i, each in enumerate(tuned.module.model.layers) if len(each.weight)]
    assert (floating, facts["float_layers"], facts["quantized_share"]) == ([2], ["layers.2"], 7 / 8)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("batch_size", [1, 64])
def test_scaled_products_keep_a_transformer_s_outputs(build_context, precision, batch_size):
    """This uses the CPU's versions of the products. `test_gpu.py` compiles them for a GPU."""
    build, target = build_context("digits-vit", f"compile-{precision}")
    tuned, facts = load_module(scaled_linear.build_scaled(build, target), target)
    assert (facts["quantized_ops"], facts["merged_layers"], facts["patch_products"]) == (8, 6, 1)
    products = [each for each in tuned.modules() if isinstance(each, scaled_linear.Product)]
    assert {each.weight.element_size() for each in products} == {1}
    images = build.batch(64)["input"]
    ours = torch.cat([tuned(part)[0] for part in images.split(batch_size)]).float()
    error = output_error(ours.numpy(), build.module()(images)[0].numpy())
    assert error == pytest.approx(facts["calibration_error"], rel=0.5)
    assert 0.005 < error < 0.1


def test_a_merged_product_can_be_viewed_at_every_batch_size(build_context):
    for batch_size in (1, 4):
        build, target = build_context(":flattens_its_query", "compile-fp8", batch_size)
        tuned, facts = load_module(scaled_linear.build_scaled(build, target), target)
        assert facts["merged_layers"] == 2
        assert tuned(*target.example.values())[0].shape == (batch_size, 16)


def test_convolutions_alone_give_no_8_bit_compile_row(build_context):
    with pytest.raises(Unavailable, match="no layer that this runtime runs in FP8"):
        scaled_linear.build_scaled(*build_context(":convolutions_only", "compile-fp8"))


def test_the_fast_gelu_is_as_near_as_it_says():
    x = torch.linspace(-300, 300, 600_001)
    assert (scaled_linear.TanhGelu()(x) - torch.nn.functional.gelu(x)).abs().max() < 0.0005


def test_openvino_rows_say_what_their_kernels_compute_in(measure):
    pytest.importorskip("openvino", reason="OpenVINO is not installed")
    _, full, quantized = measure("digits", "openvino-fp32", "openvino-int8", examples="all").rows
    assert (full.status, full.ran["products"]) == ("ok", {"fp32": 4})
    assert (full.ran["execution_precision"], full.ran["threads"]) == (
        "fp32",
        full.params["threads"],
    )
    assert (quantized.status, quantized.ran["products"]) == ("ok", {"int8": 4})
    assert quantized.quality.f1 > 0.97
    narrow = measure(":convolutions_only", "openvino-bf16").rows[1]
    if "avx512f" in cpu_flags():
        assert (narrow.status, list(narrow.ran["products"])) == ("ok", ["bf16"])
    else:
        assert (narrow.status, "in BF16 on this CPU" in narrow.reason) == ("unavailable", True)


@pytest.mark.parametrize("variant", ["onnx-int8", "openvino-int8"])
@pytest.mark.quick
def test_static_int8_does_not_saturate(measure, variant):
    """On a CPU without VNNI, sums of 8-bit products can overflow their 16-bit registers."""
    row = measure(":saturating_convolution", variant).rows[1]
    if row.status == "unavailable" and "not installed" in row.reason:
        pytest.skip(row.reason)
    assert row.ran["quantized_ops"] == 1
    assert row.quality.output_error < 0.1


def test_depthwise_convolutions_keep_their_fast_signed_weights(measure):
    row = measure(":saturating_depthwise", "onnx-int8").rows[1]
    assert (row.ran["quantized_ops"], row.ran["unsigned_layers"]) == (1, 0)
    assert row.quality.output_error < 0.1


def test_every_convolution_around_a_residual_sum_runs_in_int8(measure):
    row = measure(":residual", "onnx-int8").rows[1]
    assert (row.status, row.ran["products"]) == ("ok", {"int8": 4})


def minimal_build(folder, module=None):
    """Return the parts of a `Build` that a single step needs."""
    return SimpleNamespace(
        module=lambda: module, cached=lambda _, make, **key: make(folder) or folder
    )


@torch.no_grad()
def test_dynamic_int8_runs_pytorch_s_own_encoder(tmp_path):
    """Given a padding mask, the stack has a fused path apart from that of its layers."""
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 1).eval()
    inputs = {"src": torch.randn(4, 5, 32), "src_key_padding_mask": torch.zeros(4, 5).bool()}
    expected = encoder(**inputs).numpy()
    artifact = dynamic_int8.build(minimal_build(tmp_path, encoder), None)
    quantized = torch.load(artifact / "module.pt", weights_only=False)
    assert read_facts(artifact)["quantized_ops"] == 2
    assert 1e-4 < output_error(quantized(**inputs).numpy(), expected) < 0.05


class MaskedLstm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(4, 4), torch.nn.Linear(4, 4, bias=False)
        self.register_buffer("mask", torch.ones(64, 4).tril().bool())

    def forward(self, x):
        hidden = self.lstm(x)[0][-1]
        return torch.where(self.mask[: hidden.size(0)], self.head(hidden), 0.0)


@pytest.mark.parametrize(("kinds", "share"), [(["LSTM", "MatMul"], 1), (["LSTM"], 128 / 144)])
def test_the_quantized_share_counts_no_bias_scale_or_mask(tmp_path, kinds, share):
    file, axes = tmp_path / "model.onnx", {"input_names": ["x"], "dynamic_axes": {"x": {1: "n"}}}
    torch.onnx.export(MaskedLstm(), (torch.ones(3, 2, 4),), file, dynamo=False, **axes)
    quantize_dynamic(onnx.load(file), file, kinds, per_channel=True)
    assert quantized_share(load(tmp_path).graph) == pytest.approx(share, abs=1e-4)


@pytest.mark.parametrize(("opset", "activation"), [(18, "Relu"), (20, "Gelu")])
def test_a_quantized_graph_stays_valid_in_fp16_at_any_opset(tmp_path, opset, activation):
    """`Gelu` came with opset 20, and FP16 scales with 19."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": {opset}]>
        rounded (float[2] x) => (float[2] y) <float scale = {{0.5}}, int8 zero = {{0}}> {{
            [quantize] q = QuantizeLinear(x, scale, zero)
            [dequantize] d = DequantizeLinear(q, scale, zero)
            [activate] y = {activation}(d)
        }}
    """)
    onnx.save(model, tmp_path / "model.onnx")
    write_facts(tmp_path, {})
    onnx.checker.check_model(fp16_graph(minimal_build(tmp_path), tmp_path) / "model.onnx", True)
