"""Test the Python API on live modules, tensors and datasets."""

import copy
import random
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForSequenceClassification

from photofinish import InputError


@pytest.fixture
def measured(api):
    quick = {"backends": "eager-fp32", "batch_sizes": [4], "final_pairs": 0, "device": "cpu"}
    return lambda *arguments, **options: api.benchmark(*arguments, **quick | options)


def settings():
    return (
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.backends.cudnn.benchmark,
        torch.get_rng_state().tolist(),
        random.getstate(),
    )


def test_the_callers_model_and_settings_stay_as_they_were(measured):
    class Local(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.dropout = nn.BatchNorm1d(3), nn.Dropout()

        def forward(self, x):
            return self.dropout(self.norm(x))

    model, x = Local().double(), torch.randn(900, 3)
    order = x.argmax(1).argsort()
    loader = DataLoader(TensorDataset(x[order], x.argmax(1)[order]), batch_size=7, shuffle=True)
    weights, before = copy.deepcopy(model.state_dict()), settings()
    results = measured(model, loader, examples=30, threads=1, backends="onnx-fp32", name="<b>")
    assert settings() == before
    assert (model.training, model.norm.weight.requires_grad) == (True, True)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    frame = results.to_dataframe()
    assert frame[["backend", "f1", "examples"]].to_numpy().tolist() == [
        ["eager-fp32", 1, 30],
        ["onnx-fp32", 1, 30],
    ]
    assert results.pick(backends="onnx-*").backend == "onnx-fp32"
    assert not results.pick(max_latency_ms=0)
    assert "&lt;b&gt; on" in results._repr_html_()
    assert len(results.rows[0].yardstick_ms) == len(results.rows[0].latency_ms.rounds)


def test_one_example_is_enough_to_time_and_said_to_be_too_few_to_trust(measured):
    results = measured(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten()),
        torch.randn(1, 3, 8, 8),
        backends="onnx-int8",
    )
    assert [row.status for row in results.rows] == ["ok", "ok"]
    assert "1 example(s) are too few" in str(results.pick())


@pytest.mark.quick
def test_items_with_a_preprocess_function_and_one_logit_for_two_classes(measured):
    def lengths(words):
        return torch.tensor([[len(word) - 3.5] for word in words])

    words, labels = ["a", "to", "longer", "lengthy"], ["short", "Short", "long", "long"]
    options = {"preprocess": lengths, "labels": labels, "classes": ["short", "long"]}
    assert measured(nn.Identity(), words, **options).rows[0].quality.f1 == 1


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (torch.ones(2, 4), {"batch_size": 4}, "unrecognized arguments: batch_size"),
        (torch.ones(2, 4), {"batch_sizes": [0]}, "batch_sizes"),
        (torch.ones(2, 4), {"labels": [1]}, "2 examples and 1 labels"),
        ({"input": torch.ones(2, 4), "other": torch.ones(2)}, {}, "the model takes input"),
        ({"input": 3}, {}, "not a batch"),
        (None, {}, "give the shape"),
    ],
)
def test_bad_input_gets_a_message(measured, inputs, options, message):
    with pytest.raises(InputError, match=message):
        measured(nn.Linear(4, 2), inputs, **options)


def test_a_transformers_module_keeps_its_own_order_of_classes(measured):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 9}
    config = BertConfig(id2label={0: "up", 1: "down", 2: "flat"}, initializer_range=1.0, **sizes)
    torch.manual_seed(0)
    model, ids = BertForSequenceClassification(config).eval(), torch.randint(9, (24, 5))
    names = [config.id2label[int(best)] for best in model(ids).logits.argmax(1)]
    assert measured(model, {"input_ids": ids, "labels": names}).rows[0].quality.f1 == 1


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3, bias=False))
        self.linear.weight = torch.eye(3)

    def forward(self, x, mask=None):
        return self.linear(x if mask is None else x * mask)


X = torch.eye(3).repeat(4, 1)


@pytest.mark.parametrize(
    ("data", "inputs", "f1"),
    [
        (TensorDataset(X, X), ["x", "mask"], None),
        (TensorDataset(X, X.argmax(1), torch.arange(12)), ["x"], 1),
        ([{"image": each, "target": each.argmax()} for each in X], ["x"], 1),
        (list(X), ["x"], None),
    ],
)
def test_datasets_of_any_layout_reach_a_model_with_weight_norm(measured, data, inputs, f1):
    (row,) = measured(model := Masked(), data, rounds=2).rows
    assert (list(row.params["input_shapes"]), row.quality.f1) == (inputs, f1)
    assert nn.utils.parametrize.is_parametrized(model.linear)


def test_a_model_that_cannot_be_copied_gets_a_message(measured):
    (model := nn.Linear(4, 2)).lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be copied"):
        measured(model, torch.ones(2, 4))


@pytest.mark.gpu
def test_a_live_module_on_a_gpu_stays_there_and_is_compiled_and_exported(measured, tmp_path):
    class Local(nn.Linear):
        def forward(self, input):
            return torch.tanh(super().forward(input))

    model, x = Local(16, 16).cuda(), torch.randn(32, 16, device="cuda")
    results = measured(model, x, backends="compile-fp16", device="cuda")
    assert (model.weight.is_cuda, [row.status for row in results.rows]) == (True, ["ok", "ok"])
    assert all(row.energy_j > 0 for row in results.rows)
    assert results.pick(backends="compile-*", export=tmp_path).export["error_from_row"] < 1e-2
