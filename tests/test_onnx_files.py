"""Test ONNX files whose inputs or outputs are not all tensors that begin with the batch."""

import json
import runpy

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from torch import nn

from photofinish import InputError, ModelRequest, registry
from photofinish.request import Origin
from photofinish.runs.export import export

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def deployed(measure, server, tmp_path):
    """Return a function that measures and exports a file, and gives its rows and `predict.py`."""

    def deployed(path, arrays, *backends, **options):
        np.savez(data := tmp_path / "data.npz", **arrays)
        out = tmp_path / "run.json"
        results = measure(str(path), *backends, data=str(data), out=out, **options)
        row = [each for each in results.rows if each.status == "ok"][-1]
        export(row, Origin(results=results, path=out), tmp_path / "deploy", False, server)
        return results.rows, runpy.run_path(str(tmp_path / "deploy/predict.py"))

    return deployed


def items_of(arrays):
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


def read(path, *options):
    registry.load_plugins()
    request = ModelRequest(name=str(path), inputs=options, data="data.npz")
    return registry.find_model(str(path))[1].build(request)


def parsed(path, graph):
    header = '<ir_version: 8, opset_import: ["": 18]>'
    onnx.save(onnx.parser.parse_model(f"{header} {graph}"), path)
    return path


def save_classifier(path, classifier):
    """Writes the nodes that scikit-learn's exporter does: a label, and a dictionary of scores."""
    classes = classifier.classes_.tolist()
    texts = isinstance(classes[0], str)
    kind = TensorProto.STRING if texts else TensorProto.INT64
    scoring = helper.make_node(
        "LinearClassifier",
        ["X"],
        ["label", "scores"],
        domain="ai.onnx.ml",
        coefficients=classifier.coef_.ravel().tolist(),
        intercepts=classifier.intercept_.tolist(),
        post_transform="SOFTMAX",
        **{"classlabels_strings" if texts else "classlabels_ints": classes},
    )
    keys = {"classlabels_strings" if texts else "classlabels_int64s": classes}
    zipping = helper.make_node("ZipMap", ["scores"], ["probability"], domain="ai.onnx.ml", **keys)
    scores = helper.make_map_type_proto(kind, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    graph = helper.make_graph(
        [scoring, zipping],
        "classifier",
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, [None, 4])],
        [
            helper.make_tensor_value_info("label", kind, [None]),
            helper.make_value_info("probability", helper.make_sequence_type_proto(scores)),
        ],
    )
    opsets = [helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


@pytest.mark.parametrize("names", [[1, 2, 5], ["high", "low", "medium"]])
def test_a_zipmap_gives_scikit_learn_s_accuracy_and_probabilities(deployed, tmp_path, names):
    features, indices = load_iris(return_X_y=True)
    labels = np.array(names)[indices]
    classifier = LogisticRegression(C=0.05).fit(features, labels)
    save_classifier(path := tmp_path / "iris.onnx", classifier)
    (row,), predict = deployed(path, {"X": features, "y": labels}, "onnx-fp32", examples="all")
    expected = accuracy_score(labels, classifier.predict(features))
    assert row.quality.accuracy == pytest.approx(expected)
    probabilities = predict["Predictor"]()(items_of({"X": features}))[0]
    np.testing.assert_allclose(probabilities, classifier.predict_proba(features), atol=1e-5)
    assert json.loads((tmp_path / "deploy/labels.json").read_text()) == list(map(str, names))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(4, 16, 2, batch_first=True), nn.Linear(16, 8)

    def forward(self, x, state, gain):
        steps, state = self.gru(x, state)
        return self.head(steps[:, -1]) * gain, state


@pytest.mark.parametrize(("options", "size"), [(("gain=0.5",), 2), ((), 1)])
@torch.no_grad()
def test_each_example_keeps_its_own_state_and_scalar(deployed, tmp_path, options, size):
    """At batch 2, the state's two layers could be taken for the batch."""
    module, path = Stateful().eval(), tmp_path / "gru.onnx"
    x, state = torch.randn(9, 3, 4), torch.randn(2, 9, 16)
    gains = torch.full((9,), 0.5) if options else torch.rand(9)
    torch.onnx.export(
        module,
        (x, state, gains[0]),
        path,
        input_names=["x", "state", "gain"],
        output_names=["y", "next"],
        dynamic_axes={"x": {0: "n"}, "state": {1: "n"}, "y": {0: "n"}, "next": {1: "n"}},
        dynamo=False,
    )
    arrays = {"x": x.numpy(), "state": state.transpose(0, 1).numpy(), "gain": gains.numpy()}
    rows, predict = deployed(path, arrays, "onnx-int8", inputs=options, batch_sizes=(2,))
    assert [row.status for row in rows if row.batch_size == size] == ["ok", "ok"]
    assert {row.status for row in rows if row.batch_size != size} <= {"unavailable"}
    y, next_state = predict["Predictor"]()(items_of(arrays))
    expected_y, expected_state = module(x, state, gains[:, None])
    np.testing.assert_allclose(y, expected_y, atol=0.02)
    np.testing.assert_allclose(next_state, expected_state.transpose(0, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "shapes", "batch_size"),
    [
        ("float[n, 8] x, float[2, n, 16] h", [(8,), (2, 16)], None),
        ("float[2, n, 16] h, float[n, 8] x", [(2, 16), (8,)], None),
        ("float[a, 8] x, float[2, b, 16] h", [(8,), (2, 16)], None),
        ("float[steps, n, 8] x, float[2, n, 16] h", [(None, 8), (2, 16)], None),
        ("float[steps, batch, 8] x", [(None, 8)], None),
        ("float[a, steps] x, float[b, steps] mask", [(None,), (None,)], None),
        ("float[3, 8] x, float[2, 3, 16] h", [(8,), (2, 16)], 3),
        ("float[1, steps] x, float[1, steps] mask", [(None,), (None,)], 1),
        ("float[n, 8] x, float[3] scales", [(8,), (3,)], 1),
        ("float[n, 8] x, float[1] speed", [(8,), ()], 1),
        ("float[n, 8] x, int64 rate", [(8,), ()], 1),
    ],
)
def test_the_batch_axis_of_each_input_is_found(tmp_path, inputs, shapes, batch_size):
    path = parsed(tmp_path / "net.onnx", f"net ({inputs}) => (float[] y) {{ y = Neg(x) }}")
    model = read(path)
    assert [each.shape for each in model.preprocess.inputs] == shapes
    assert model.batch_size == batch_size


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        ("(float[3, 8] x, int64 k) => (float[3, 8] y) { y = Neg(x) }", (), "--input k=VALUE"),
        ("(float[n, 8] x, int64 k) => (float[n, 8] y) { y = Neg(x) }", ("k=0.5",), "single int64"),
        ("(float x) => (float y) { y = Neg(x) }", ("x=1",), "leave one for the examples"),
        ("(float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x) }", (), "output y .* only"),
    ],
)
def test_a_file_that_cannot_be_measured_is_refused_with_a_cure(tmp_path, graph, options, message):
    with pytest.raises(InputError, match=message):
        read(parsed(tmp_path / "net.onnx", f"net {graph}"), *options)
