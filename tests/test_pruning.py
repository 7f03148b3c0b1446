"""Test pruning, and the rows of a pruned model."""

import copy
import dataclasses
import json

import pytest
import torch
from PIL import Image

from photofinish import InputError
from photofinish.cli.commands import main
from photofinish.loading.modules import Flat
from photofinish.report.conclusions import conclusions
from photofinish.report.markdown import report
from photofinish.report.sections import sections
from photofinish.results.ranking import why_unsound
from photofinish.results.schema import Limits, Speedup
from photofinish.scenarios.inference.pruning import prune


@pytest.fixture
def own_models(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent / "plugins")
    import own_models

    torch.manual_seed(0)
    return own_models


def test_unstructured_pruning_zeroes_the_smallest_weights_and_no_table(own_models):
    model = own_models.tiny_bert().module.eval()
    before = copy.deepcopy(model)
    facts = prune(model, {}, 0.25, structured=False)
    assert facts == {"sparsity": 0.25, "removed_share": 0}
    old, new = before.classifier.weight.abs(), model.classifier.weight
    assert old[new == 0].max() < old[new != 0].min()
    table = "bert.embeddings.word_embeddings.weight"
    assert torch.equal(model.get_parameter(table), before.get_parameter(table))


def test_structured_pruning_removes_the_channels_that_carry_nothing(own_models):
    model = own_models.Residual().eval()
    model.block[-1].weight.data[:, 1::4] = 0
    images = {"x": torch.randn(2, 3, 8, 8)}
    expected = model(**images)
    facts = prune(Flat(model, ["x"]), images, 0.2, structured=True)
    assert (model.block[0].out_channels, model.block[3].groups) == (48, 48)
    assert facts["removed_share"] == pytest.approx(16 * (16 + 9 + 16) / 3056, abs=1e-4)
    torch.testing.assert_close(model(**images), expected)


def test_structured_pruning_narrows_a_transformer_s_feed_forward_layers_and_no_head(own_models):
    model, inputs = own_models.tiny_bert().module.eval(), own_models.tokenize(["a text"])
    facts = prune(Flat(model, list(inputs)), inputs, 0.2, structured=True)
    layer = model.bert.encoder.layer[0]
    assert layer.intermediate.dense.out_features == layer.output.dense.in_features < 64
    assert facts["removed_share"] == pytest.approx(0.2, abs=0.05)
    assert layer.attention.self.value.weight.shape == (32, 32)


def test_structured_pruning_narrows_gpt2(own_models):
    model, inputs = own_models.tiny_gpt2().module.eval(), own_models.tokenize(["a text"])
    prune(Flat(model, list(inputs)), inputs, 1 / 6, structured=True)
    assert model.h[0].mlp.c_proj.in_features == 96


def test_a_model_with_no_channel_to_remove_is_refused():
    with pytest.raises(InputError, match="--prune-method unstructured"):
        prune(Flat(torch.nn.Linear(4, 4), ["input"]), {"x": torch.ones(1, 4)}, 0.2, True)


def test_pruned_rows_are_checked_against_the_pruned_model_and_scored_against_the_whole(
    measure, tmp_path
):
    options = {"examples": None, "batch_sizes": (64,), "out": tmp_path / "out.json"}
    measure("digits", "eager-fp32", prune=0.8, **options)
    results = measure("digits", "onnx-fp32", "faulty-constant", prune=0.8, **options)
    whole, pruned, _, exported, _, constant = results.rows
    assert [row.name for row in (whole, pruned)] == [
        "eager-fp32",
        "eager-fp32 pruned 80% unstructured",
    ]
    assert {row.baseline_id for row in results.rows} == {whole.id}
    assert (exported.status, constant.status) == ("ok", "wrong")
    assert exported.quality.output_error == pruned.quality.output_error > 0.1
    assert exported.ran["sparsity"] == pytest.approx(0.8, abs=0.001)
    assert exported.quality.f1_change.value == pytest.approx(pruned.quality.f1 - whole.quality.f1)
    assert "loses" in why_unsound(exported, Limits())

    def said(gain):
        speeds = {exported.id: gain, pruned.id: 1.0}
        rows = [
            dataclasses.replace(row, speedup=Speedup(value=v, low=v - 0.01, high=v + 0.01))
            for row in results.rows
            for v in [speeds.get(row.id, 1.0)]
        ]
        return conclusions(*sections(dataclasses.replace(results, rows=rows)))

    assert "takes out 80.0% of the weights and changes F1 by -" in said(1.03)
    assert "Nothing got faster" in said(1.03)
    assert "Faster than unpruned: onnx-fp32 1.30× at batch 64." in said(1.3)
    assert "| onnx-fp32 pruned 80% unstructured" in report(sections(results))


def test_without_scores_a_pruned_row_cannot_win(measure):
    whole, pruned = measure("digits", "eager-fp32", prune=0.2, random_weights=True).rows
    assert (pruned.status, why_unsound(whole, Limits())) == ("ok", None)
    assert "what pruning has cost" in why_unsound(pruned, Limits())


def test_a_model_that_reads_image_files_is_pruned(measure, tmp_path):
    (folder := tmp_path / "images").mkdir()
    for shade in (0, 255):
        Image.new("RGB", (9, 9), (shade, 9, 9)).save(folder / f"{shade}.png")
    options = {"data": str(folder), "prune": 0.2, "prune_method": "structured"}
    pruned = measure("resnet18", "eager-fp32", random_weights=True, **options).rows[1]
    assert pruned.status == "ok"
    assert pruned.ran["removed_share"] == pytest.approx(0.2, abs=0.02)


def test_the_flags_reach_the_rows(shared_server, tmp_path, capsys):
    options = ["--backends=onnx-int8", "--batch-sizes=64", "--final-pairs=0", "--rounds=2"]
    options += ["--prune-method=Structured", "--calibration-method=MinMax"]
    assert main(["run", "digits", *options]) == 2
    assert "--prune 0.2" in capsys.readouterr().err
    assert main(["run", "digits", *options, "--prune=0.2", f"--out={tmp_path}/out.json"]) == 0
    row = json.loads((tmp_path / "out.json").read_text())["rows"][-1]
    assert (row["status"], row["params"]["pruning"]) == ("ok", "20% structured")
    assert row["ran"]["removed_share"] == pytest.approx(0.2, abs=0.02)
    assert (row["ran"]["calibration"], row["ran"]["settings_tried"]) == ("min-max", 1)
