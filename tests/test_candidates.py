"""Test that a user's own artifact races, and is checked like any row."""

import numpy as np
import onnx
import pytest
import torch
from encoders import exported, save_encoder, texts
from huggingface_hub import hf_hub_download

from photofinish import InputError
from photofinish.cli.commands import main
from photofinish.request import Request
from photofinish.results.ranking import state_of
from photofinish.scenarios.candidates import open_candidates


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).logits


def to_onnx(module, example, path, free=True):
    names = ["ids", "mask"]
    axes = {name: {0: "n", 1: "length"} if free else {0: "n"} for name in names}
    torch.onnx.export(module, example, path, input_names=names, dynamic_axes=axes, dynamo=False)


def test_each_format_is_checked_against_the_model(measure, server, tmp_path):
    module, tokenizer = save_encoder(tmp_path / "model")
    tokens = tokenizer(texts(4), padding=True, return_tensors="pt")
    example, logits = (tokens["input_ids"], tokens["attention_mask"]), Logits(module).eval()
    to_onnx(logits, tuple(each.int() for each in example), tmp_path / "right.onnx")
    to_onnx(logits, example, tmp_path / "short.onnx", free=False)
    torch.jit.trace(logits, example).save(tmp_path / "traced.pt")
    free = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},) * 2
    torch.export.save(torch.export.export(logits, example, dynamic_shapes=free), tmp_path / "a.pt2")
    expected = logits(*example).numpy()
    module.classifier.weight.neg_()
    to_onnx(logits, example, tmp_path / "other.onnx")
    statuses = {"right.onnx": "ok", "traced.pt": "ok", "a.pt2": "ok", "other.onnx": "wrong"}
    statuses["short.onnx"] = "unavailable"
    files, out = tuple(str(tmp_path / name) for name in statuses), tmp_path / "run.json"
    found = measure(str(tmp_path / "model"), "eager-fp32", candidates=files, out=out)
    rows = {each.backend.removeprefix("candidate:"): each for each in found.rows[1:]}
    assert {name: each.status for name, each in rows.items()} == statuses, rows
    assert f"give --input-shape {example[0].shape[1]}" in rows["short.onnx"].reason
    (scores,) = exported(found, rows["right.onnx"], out, server)("__call__", texts(4))
    assert scores == pytest.approx(expected, abs=1e-4)


def test_a_candidate_changes_with_the_file_that_holds_its_weights(tmp_path):
    def digest():
        torch.onnx.export(torch.nn.Linear(32, 32), (torch.ones(2, 32),), file, dynamo=False)
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(
            onnx.load(file), file, save_as_external_data=True, location="weights", size_threshold=0
        )
        (found,) = open_candidates(Request(models=(), candidates=(str(file),))).values()
        return file.read_bytes(), found.variant.options["digest"]

    file = tmp_path / "net.onnx"
    (graph, first), (same_graph, second) = digest(), digest()
    assert graph == same_graph
    assert first != second


def test_an_openvino_file_races(measure, tmp_path):
    openvino = pytest.importorskip("openvino")
    (tmp_path / "net.py").write_text(
        "import torch\ndef build():\n    torch.manual_seed(0)\n    return torch.nn.Linear(8, 3)\n"
    )
    torch.manual_seed(0)
    file, axes = tmp_path / "net.onnx", {"x": {0: "n"}}
    linear, example = torch.nn.Linear(8, 3), (torch.ones(2, 8),)
    torch.onnx.export(linear, example, file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    openvino.save_model(openvino.Core().read_model(file), tmp_path / "net.xml")
    options = {"input_shape": (8,), "candidates": (str(tmp_path / "net.xml"),)}
    _, own = measure(f"{tmp_path}/net.py:build", "eager-fp32", **options).rows
    assert (own.backend, own.status, own.ran["precision"]) == ("candidate:net.xml", "ok", "fp16")
    assert 0 < own.quality.output_error < 0.01


@pytest.mark.hub
def test_a_quantized_encoder_gets_the_models_pooling_and_metric(measure, shared_data):
    """trec_eval gives the original model these two scores."""
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    options = {"data": str(shared_data / "retrieval"), "examples": "all", "batch_sizes": (1,)}
    model = "sentence-transformers/all-MiniLM-L6-v2"
    found = measure(model, "eager-fp32", candidates=(file,), iterations=2, **options)
    baseline, own = found.rows
    scores = [each.value for each in baseline.quality.metrics.values()]
    assert scores == pytest.approx([0.9452, 0.9289], abs=1e-4)
    assert baseline.params["cut"] == 13
    assert (own.backend, own.ran["precision"]) == ("candidate:model_quantized.onnx", "int8")
    assert (own.quality.metric, state_of(own, found.limits)) == ("ndcg_at_10", "sound")
    assert 0 < own.quality.output_error < 0.3


def test_a_file_that_no_backend_reads_is_refused(measure, tmp_path):
    np.save(file := tmp_path / "weights.npy", np.ones(3))
    with pytest.raises(InputError, match=r"no backend reads the candidate .*weights\.npy; give"):
        measure("digits", "eager-fp32", candidates=(str(file),))
    (file := tmp_path / "cut.onnx").write_bytes(b"no graph")
    with pytest.raises(InputError, match=r"cannot read the candidate .*cut\.onnx"):
        measure("digits", "eager-fp32", candidates=(str(file),))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--candidate missing.onnx", "there is no file missing.onnx"),
        ("--candidate a/m.onnx --candidate b/m.onnx", "two candidates are called m.onnx"),
        ("--metric missing.py:score", "there is no file missing.py"),
        ("--metric werr", "Did you mean wer?"),
    ],
)
def test_bad_options_are_refused_before_any_model_loads(options, message, capsys):
    assert main(["run", "digits", *options.split()]) != 0
    assert message in capsys.readouterr().err
