"""Test the remedies for a model that loses too much with every layer in 8 bits."""

import math

import numpy as np
import pytest
import torch
from photofinish.backends._onnx import graphs
from photofinish.backends._onnx.channels import layer_name, observe_channels
from photofinish.backends._onnx.equalize import equalize
from photofinish.backends._onnx.qdq import Dialect, quantize
from photofinish.backends._quant.calibration import Observed
from photofinish.backends._quant.float_layers import MAX_RANKING_TRIALS, MAX_STEPS, Step, search
from photofinish.backends._quant.settings import Setting
from photofinish.backends._quant.trials import Trial
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")
BRIEF = {"batch_sizes": 4, "device": "cpu", "threads": 1, "iterations": 2, "final_pairs": 0}
BRIEF |= {"examples": 32}


def searched(harm, work, max_error):
    """Search a model whose squared error is the sum of its quantized layers' harm."""
    calls = []

    def run(floating, count):
        calls.append(count)
        error = math.sqrt(sum(each for name, each in harm.items() if name not in floating))
        return Trial(error, float_layers=tuple(name for name in work if name in floating))

    _, facts = search(work, run, [Step("all", run((), None))], max_error)
    assert len(calls) <= 1 + MAX_RANKING_TRIALS + MAX_STEPS
    return facts


@pytest.mark.quick
@pytest.mark.parametrize(("max_error", "expected"), [(0.6, []), (0.35, ["7"]), (0.1, ["7", "30"])])
def test_a_looser_limit_keeps_fewer_layers(max_error, expected):
    work = {str(index): 1e6 for index in range(50)}
    harm = dict.fromkeys(work, 1e-4) | {"7": 0.2, "30": 0.09}
    assert searched(harm, work, max_error)["float_layers"] == expected


@pytest.mark.quick
def test_cheap_layers_go_first_and_even_harm_is_not_worth_any():
    work = {"large": 40, "small": 5, "other": 5, "rest": 50}
    harm = {"large": 0.05, "small": 0.03, "other": 0.03, "rest": 0}
    assert searched(harm, work, 0.25)["float_layers"] == ["small", "other"]
    work = {"first": 1, "second": 1, "third": 1}
    assert searched(dict.fromkeys(work, 0.1), work, 0.01)["float_layers"] == []


class Stream(nn.Module):
    """Its residual stream has one huge channel, and no factor passes the sigmoid."""

    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.mix, self.gate, self.head = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1), nn.Linear(8, 4)
        self.stem.weight.data[0] *= 300
        for layer in (self.depthwise.weight[0], self.gate.weight[:, 0], self.head.weight[:, 0]):
            layer.data /= 300

    def forward(self, x):
        y = self.stem(x).relu()
        y = (y + self.mix(self.depthwise(y).sigmoid())).relu()
        return self.head(nn.functional.adaptive_avg_pool2d(y, 1).flatten(1)), self.gate(y)


def observed_graph(module, x, folder):
    torch.onnx.export(module.eval(), (x,), folder / "model.onnx", input_names=["x"], dynamo=False)
    model = graphs.load(folder)
    return model, observe_channels(folder, model.graph, [{"x": x}], folder)


@pytest.mark.quick
@torch.no_grad()
def test_equalizing_a_residual_stream_keeps_the_outputs_and_adds_no_operator(tmp_path):
    torch.manual_seed(0)
    module, x = Stream(), torch.randn(32, 3, 8, 8)
    model, layers = observed_graph(module, x, tmp_path)
    operators, factors = len(model.graph), equalize(model.graph, layers)
    assert (
        sorted(layer_name(each) for each in factors if each.op_type == "Conv")[0]
        == "/depthwise/Conv"
    )
    assert (len(factors), len(model.graph)) == (3, operators)
    assert all(each[0] > 10 * np.median(each) for each in factors.values())
    graphs.save(model, tmp_path)
    for ours, theirs in zip(graphs.run_once(tmp_path, {"x": x}), module(x), strict=True):
        assert ours == pytest.approx(theirs.numpy(), abs=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(8, 6, 3, groups=2, bias=False), (8, 3, 3)),
        (lambda: nn.Linear(8, 6), (8,)),
        (lambda: nn.Linear(8, 6), (5, 8)),
    ],
)
@torch.no_grad()
def test_a_corrected_bias_leaves_no_error_at_the_mean_input(tmp_path, layer, shape):
    """The inputs are whole numbers, which 8 bits hold exactly."""
    torch.manual_seed(0)
    values = torch.arange(8.0).mul(30).view(-1, *[1] * (2 if len(shape) == 3 else 0))
    module, x, errors = layer(), values.expand(4, *shape).contiguous(), []
    for corrects in (False, True):
        model, layers = observed_graph(module, x, tmp_path)
        means = {layer_name(node): seen.means for node, seen in layers.items() if corrects}
        ranges, dialect = {"x": Observed(0, 255, [1] * 2048)}, Dialect(against_saturation="7-bit")
        quantize(model.graph, dialect, ranges, Setting("min-max"), {}, means)
        graphs.save(model, tmp_path)
        errors.append(np.abs(graphs.run_once(tmp_path, {"x": x})[0] - module(x).numpy()).max())
    assert errors[1] < 0.01 < 0.1 < errors[0]


def test_outlier_channels_are_equalized_before_any_layer_is_given_up(api):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(32, 32), nn.Tanhshrink(), nn.Linear(32, 32)).requires_grad_(
        False
    )
    x = torch.randn(200, 32) * torch.tensor([100.0] + [1.0] * 31)
    module[0].weight[:, 0] /= 100
    found = api.benchmark(module, x, backends="onnx-int8,openvino-int8", **BRIEF)
    for row in (each for each in found.rows[1:] if "not installed" not in str(each.reason)):
        assert (row.ran["float_layers"], row.ran["products"]) == ([], {"int8": 2})
        assert row.quality.output_error < 0.1
    assert "channels equalized (chosen)" in found.to_markdown()


def test_the_user_s_limit_decides_how_many_layers_stay_in_floating_point(api, tmp_path):
    options = BRIEF | {"backends": "onnx-int8"}
    loose = api.benchmark("digits-vit", **options).rows[1]
    limit = 0.8 * loose.ran["calibration_error"]
    found = api.benchmark("digits-vit", max_output_error=limit, **options)
    ran = found.rows[1].ran
    assert (loose.ran["float_layers"], loose.ran["max_calibration_error"]) == ([], 0.125)
    assert ran["calibration_error"] <= limit
    assert 0 < len(ran["float_layers"]) == ran["products"]["fp32"] - loose.ran["products"]["fp32"]
    for text in (found.to_markdown(), found.to_html()):
        assert f"{len(ran['float_layers'])} in floating point (chosen)" in text
        assert ran["float_layers"][-1].rpartition("/")[2] in text
    picked = found.pick(backends="onnx-int8", max_output_error=1, export=tmp_path / "deploy")
    assert picked.export["error_from_row"] == 0


def test_random_weights_start_no_search_and_a_dynamic_row_takes_no_scored_example(
    measure, tmp_path
):
    assert "float_layers" not in measure("digits", "onnx-int8", random_weights=True).rows[1].ran
    np.savez(
        data := tmp_path / "x.npz", x=np.random.default_rng(0).normal(size=(40, 16)).astype("f")
    )
    (tmp_path / "net.py").write_text("import torch\ndef build(): return torch.nn.Linear(16, 16)\n")
    for examples, searches in ((20, True), (40, False)):
        row = measure(
            f"{tmp_path}/net.py:build", "onnx-int8", data=str(data), examples=examples
        ).rows[1]
        assert (row.quality.examples, "float_layers" in row.ran) == (examples, searches)


def test_a_resumed_run_can_add_a_dynamic_row_and_keeps_the_file_s_limit(api, tmp_path):
    class WithLoss(nn.Linear):
        def forward(self, x):
            return super().forward(x), x.sum()

    module, x = WithLoss(16, 16), torch.randn(80, 16)
    options = BRIEF | {"out": tmp_path / "run.json"}
    api.benchmark(module, x, backends="eager-fp32", max_output_error=0.05, **options)
    _, row = api.benchmark(module, x, backends="onnx-int8", resume=True, **options).rows
    assert (row.status, row.ran["max_calibration_error"]) == ("ok", 0.045)
