"""Test each task from a checkpoint and its data to an export that answers."""

import json

import numpy as np
import pytest
import torch
import transformers
from encoders import exported, save_encoder, texts
from sklearn.metrics import f1_score, r2_score

from photofinish import InputError
from photofinish.loading.builder import build_with_original
from photofinish.request import Request
from photofinish.results.ranking import state_of

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
METRIC = """
import numpy as np

def token_accuracy(outputs, labels):
    pairs = zip(outputs[0], labels, strict=True)
    hits = np.concatenate([(own.argmax(1) == right)[right >= 0] for own, right in pairs])
    return hits.mean()
"""


def states(results):
    return [state_of(each, results.limits) for each in results.rows]


def test_a_tagger_is_scored_by_entities_or_by_the_users_metric(measure, server, tmp_path):
    module, tokenizer = save_encoder(tmp_path / "model", "TokenClassification", TAGS)

    def tags_of(text):
        return [
            TAGS[i]
            for i in module(**tokenizer(text, return_tensors="pt")).logits[0, 1:-1].argmax(1)
        ]

    sentences = (zip(text.split(), tags_of(text), strict=True) for text in texts(16))
    lines = ("".join(f"{word} {tag}\n" for word, tag in each) for each in sentences)
    (data := tmp_path / "dev.conll").write_text("\n".join(lines))
    (tmp_path / "own.py").write_text(METRIC)
    options = {"data": str(data), "metric": f"{tmp_path}/own.py:token_accuracy"}
    found = measure(
        str(tmp_path / "model"), "onnx-fp32", "ruined-int8", **options, out=tmp_path / "run.json"
    )
    assert states(found) == ["sound", "sound", "not sound"]
    quality = found.rows[1].quality
    assert {name: each.value for name, each in quality.metrics.items()} == {
        "entity_f1": 1,
        "token_accuracy": 1,
    }
    assert (quality.metric, quality.cosine) == ("token_accuracy", None)
    text = "Ada is in  Paris sadly"
    (entities,) = exported(found, found.rows[1], tmp_path / "run.json", server)("predict", text)
    words = [
        (each["label"], w) for each in entities for w in text[each["start"] : each["end"]].split()
    ]
    pairs = zip(tags_of(text), text.split(), strict=True)
    assert words == [(tag[2:], word) for tag, word in pairs if tag != "O"] != []


def test_a_long_context_is_read_in_windows_and_the_export_gives_the_span(measure, server, tmp_path):
    module, tokenizer = save_encoder(tmp_path / "model", "QuestionAnswering", "ab")

    def best_span(context):
        found = module(**tokenizer("who ?", context, return_tensors="pt"))
        starts, ends, words = (
            found.start_logits[0, 4:-1],
            found.end_logits[0, 4:-1],
            context.split(),
        )
        spans = [(a, b) for a in range(len(words)) for b in range(a, len(words))]
        first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
        return " ".join(words[first : last + 1])

    contexts = texts(12, longest=25)
    answers = {each: best_span(each) for each in contexts} | {"the plot " * 140: "the"}
    paragraphs = [
        {"context": context, "qas": [{"question": " who ?", "answers": [{"text": answer}]}]}
        for context, answer in answers.items()
    ]
    (data := tmp_path / "dev.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    out = tmp_path / "run.json"
    found = measure(
        str(tmp_path / "model"), "onnx-fp32", data=str(data), metric="exact_match", out=out
    )
    quality = found.rows[1].quality
    # The long context has 280 tokens, and each window of 160 adds 102 new ones.
    assert (quality.metric, quality.examples) == ("exact_match", 12 + 3)
    assert quality.deciding.value >= 12 / 13
    items = [{"question": "who ?", "context": each} for each in contexts]
    given = exported(found, found.rows[1], out, server)("predict", items)
    assert [each["answer"] for each in given] == list(map(best_span, contexts))


@pytest.mark.parametrize("kind", ["entailment", "reranking", "regression", "multi-label"])
def test_a_table_of_pairs_gets_the_metric_of_the_checkpoints_head(measure, tmp_path, kind):
    labels = "a" if kind in ("reranking", "regression") else "abc"
    problem = "multi_label_classification" if kind == "multi-label" else None
    module, tokenizer = save_encoder(tmp_path / "model", labels=labels, problem_type=problem)
    firsts, seconds = np.repeat(["who", "the plot", "ada is", "in"], 4).tolist(), texts(16)
    logits = module(**tokenizer(firsts, seconds, padding=True, return_tensors="pt")).logits.numpy()
    noisy = logits + np.random.default_rng(0).normal(size=logits.shape) * logits.std()
    header, name = "premise,hypothesis,label", "f1"
    if kind == "entailment":
        cells = noisy.argmax(1)
        expected = f1_score(cells, logits.argmax(1), labels=np.unique(cells), average="macro")
    elif kind == "reranking":
        header, name, cells = "query,text,label", "mrr", [1, 0, 0, 0] * 4
        expected = np.mean([1 / (each >= each[0]).sum() for each in logits.reshape(4, 4)])
    elif kind == "regression":
        name, cells, expected = "r2", noisy[:, 0], r2_score(noisy, logits)
    else:
        cells = ["|".join(np.array(list("abc"))[each > 0]) for each in noisy]
        present = np.flatnonzero((noisy > 0).any(0))
        expected = f1_score(noisy > 0, logits > 0, labels=present, average="macro")
    lines = (f"{a},{b},{cell}\n" for a, b, cell in zip(firsts, seconds, cells, strict=True))
    (data := tmp_path / "pairs.csv").write_text(f"{header}\n{''.join(lines)}")
    (row,) = measure(str(tmp_path / "model"), "eager-fp32", data=str(data)).rows
    assert (row.quality.metric, row.quality.deciding.value) == (
        name,
        pytest.approx(expected, abs=1e-4),
    )


@pytest.mark.parametrize("last_layer", [torch.nn.Identity, torch.nn.Sigmoid])
def test_every_example_of_a_multi_label_model_has_the_same_threshold(api, last_layer):
    logits = torch.tensor([[0.3, 0.2], [-2, 3], [0.1, -0.4], [0.4, 0.45]]).repeat(4, 1)
    options = {"batch_sizes": 4, "device": "cpu", "threads": 1, "iterations": 2}
    labels = (logits > 0).long()
    found = api.benchmark(last_layer(), logits, labels=labels, backends="eager-fp32", **options)
    assert found.rows[0].quality.metrics["micro_f1"].value == 1


def test_a_function_from_python_decides_for_a_regression(api):
    torch.manual_seed(0)
    module, x = torch.nn.Linear(6, 2), torch.randn(64, 6)
    y = module(x).detach() + 0.1 * torch.randn(64, 2)

    def within_a_tenth(outputs, labels):
        return np.mean(np.abs(outputs[0] - labels) < 0.1)

    options = {"batch_sizes": 4, "device": "cpu", "threads": 1, "iterations": 2, "final_pairs": 0}
    found = api.benchmark(
        module, x, labels=y, metric=within_a_tenth, backends="ruined-int8", **options
    )
    baseline, ruined = (each.quality for each in found.rows)
    outputs = module(x).detach().numpy()
    assert (baseline.metric, baseline.beats_chance) == ("within_a_tenth", True)
    assert baseline.deciding.value == pytest.approx(within_a_tenth([outputs], y.numpy()))
    expected = r2_score(y, outputs, multioutput="variance_weighted")
    assert baseline.metrics["r2"].value == pytest.approx(expected)
    assert ruined.deciding.change.high < -0.01
    assert found.pick().row.backend == "eager-fp32"


def test_a_metric_that_cannot_tell_right_from_wrong_does_not_decide_alone(measure, tmp_path):
    (tmp_path / "blind.py").write_text("def constant(outputs, labels):\n    return 1.0\n")
    (tmp_path / "net.py").write_text("import torch\ndef build(): return torch.nn.Linear(4, 1)\n")
    x, y = np.random.default_rng(0).normal(size=(2, 16, 4))
    np.savez(data := tmp_path / "val.npz", x=x.astype("float32"), y=y[:, 0])
    model = f"{tmp_path}/net.py:build"
    (row,) = measure(
        model, "eager-fp32", data=str(data), metric=f"{tmp_path}/blind.py:constant"
    ).rows
    assert (row.quality.beats_chance, row.quality.cosine) == (False, 1)
    with pytest.raises(InputError, match=r"the metric wer does not suit .* choose from r2, rmse"):
        measure(model, "eager-fp32", data=str(data), metric="wer")


def test_a_torchvision_detector_runs_photographs_of_any_size(measure, shared_data):
    options = {"data": str(shared_data / "boxes"), "random_weights": True, "examples": 3}
    name = "torchvision:fasterrcnn_mobilenet_v3_large_320_fpn"
    (row,) = measure(name, "eager-fp32", image_size=(48,), batch_sizes=(2,), **options).rows
    assert (row.status, row.params["pipeline"], row.quality.agreement) == ("ok", "detection", 1)
    assert row.params["lengths"]["axes"] == ["height", "width"]


def test_a_detector_that_cannot_be_told_of_padding_runs_one_image_at_a_time(tmp_path):
    config = transformers.YolosConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    transformers.YolosForObjectDetection(config).save_pretrained(tmp_path)
    transformers.YolosImageProcessor().save_pretrained(tmp_path)
    name = str(tmp_path)
    assert build_with_original(name, Request(models=(name,)))[0].batch_size == 1


def test_a_run_that_read_labels_only_for_its_own_metric_exports(measure, server, tmp_path):
    save_encoder(tmp_path / "model", "MultipleChoice")[0].bert.save_pretrained(tmp_path / "model")
    lines = (f"{text},{len(text)}\n" for text in texts(8))
    (data := tmp_path / "a.csv").write_text(f"text,label\n{''.join(lines)}")
    (tmp_path / "own.py").write_text("def count(outputs, labels):\n    return len(labels)\n")
    options = {"data": str(data), "metric": f"{tmp_path}/own.py:count", "out": tmp_path / "r.json"}
    found = measure(str(tmp_path / "model"), "eager-fp32", **options)
    assert len(exported(found, found.rows[0], options["out"], server)("predict", ["ada"])) == 1
