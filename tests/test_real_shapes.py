"""Test that examples keep their own sizes, and that every variant times the same requests."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch
from encoders import POSITIONS, exported, save_encoder, texts
from hypothesis import given
from hypothesis import strategies as st
from rows import results, row

from photofinish.datasets.free_shapes import FreeShape, padded_size
from photofinish.datasets.store import Store, write_examples
from photofinish.measure import rounds
from photofinish.measure.outputs import rows_of, write_outputs
from photofinish.report import compare
from photofinish.report.markdown import report
from photofinish.report.sections import sections
from photofinish.scenarios.inference import requests
from photofinish.scenarios.inference.specs import Prepared
from photofinish.scenarios.request_sizes import MAX_BUCKETS

TOKENS = FreeShape(("tokens",), {"ids": -1})
LENGTHS = st.lists(st.integers(1, 300), min_size=1, max_size=40)


def prepared_with(lengths):
    fields = {"ids": ("int64", (max(lengths),))}
    sizes = [(each,) for each in lengths]
    store = Store(Path(), fields, len(lengths), "", {}, free=TOKENS, sizes=sizes)
    return Prepared(name="net", planned_variants=[], inputs=store, scored=len(lengths))


@pytest.fixture
def reviews(tmp_path):
    """Write texts that a tiny classifier labels itself, of which one is too long for it."""
    module, tokenizer = save_encoder(tmp_path / "model")
    own = [*texts(15), "the plot " * POSITIONS]

    def logits(text):
        tokens = tokenizer(text, truncation=True, max_length=POSITIONS, return_tensors="pt")
        return module(**tokens).logits[0].numpy()

    lines = (f"{text},{logits(text).argmax()}\n" for text in own)
    (tmp_path / "reviews.csv").write_text("text,label\n" + "".join(lines))
    return str(tmp_path / "model"), str(tmp_path / "reviews.csv"), own, logits


@pytest.mark.quick
def test_a_batch_is_padded_only_as_far_as_its_longest_example(tmp_path):
    def encode(items):
        return [[{"ids": np.arange(length)}] for length in items]

    store, _ = write_examples(tmp_path / "store", [2, 1, 5], encode, TOKENS)
    assert store.read(0, 2)["ids"].tolist() == [[0, 1], [0, -1]]
    assert store.read(1, 1, [(3,), (5,)])["ids"].tolist() == [[0, -1, -1]]
    assert store.read(2, 2)["ids"].tolist() == [[0, 1, 2, 3, 4], [0, 1, -1, -1, -1]]


@pytest.mark.quick
def test_outputs_of_varying_size_are_stored_and_read_back(tmp_path):
    batches = [[np.ones((2, 1, 2))], [[np.full((3, 2), 2.0), np.zeros((0, 2))]]]
    (output,) = write_outputs(batches, tmp_path)
    assert [each.shape for each in rows_of(output)] == [(1, 2), (1, 2), (3, 2), (0, 2)]
    assert output[1:4][:, :, 0].tolist() == [[1, 0, 0], [2, 2, 2], [0, 0, 0]]


@pytest.mark.quick
@given(LENGTHS, st.integers(1, 8))
def test_the_requests_cover_every_example_and_fit_a_few_buckets(lengths, size):
    prepared = prepared_with(lengths)
    timed = requests.timed_requests(prepared, size)
    assert {index for batch in timed for index in batch} == set(range(len(lengths)))
    buckets = requests.buckets_for(prepared, "buckets", size)
    assert len(buckets) <= MAX_BUCKETS
    assert all(padded_size([(each,)], buckets) in buckets for each in lengths)


@pytest.mark.quick
def test_buckets_follow_the_data_and_a_few_requests_stand_for_all():
    prepared = prepared_with([7] * 50 + [30] * 49 + [128])
    assert requests.buckets_for(prepared, "buckets", 1) == [(8,), (32,), (128,)]
    assert requests.buckets_for(prepared, "fixed", 1) == [(128,)]
    order = [index for (index,) in requests.timed_requests(prepared_with(range(1, 501)), 1)]
    assert abs(order[0] - 250) <= 1
    assert all(abs(np.median(order[i : i + 9]) - 250) < 60 for i in range(0, 490, 9))


@pytest.mark.quick
def test_a_quick_and_a_slow_variant_time_the_same_requests_in_each_round():
    class Recorder(list):
        awake = contextlib.nullcontext

        def ask(self, method, dropped, calls, core, first):
            self.append((first, calls))
            return [1.0] * calls

    quick, slow = Recorder(), Recorder()
    runners = [rounds.Runner(quick, 2.0, requests=9), rounds.Runner(slow, 38.0, requests=9)]
    rounds.take_turns(runners, min_rounds=4)
    assert quick == slow == [(0, 5), (5, 5), (10, 5), (15, 5)]


def test_every_kind_of_variant_runs_texts_at_their_own_lengths(measure, server, reviews, tmp_path):
    """The plug-in knows one shape only, and the exports get lengths that no row has seen."""
    model, data, own, logits = reviews
    backends = ("onnx-fp32", "torchscript-fp32", "openvino-fp32", "exported-fp32")
    found = measure(model, *backends, data=data, out=(out := tmp_path / "run.json"))
    ran = [each for each in found.rows if "not installed" not in str(each.reason)]
    assert [(each.status, each.reason, each.quality.f1) for each in ran] == [("ok", None, 1)] * len(
        ran
    )
    lengths = sorted(min(len(text.split()) + 2, POSITIONS) for text in own)
    stated = found.rows[0].params["lengths"]
    assert (stated["min"], stated["median"], stated["max"]) == ([lengths[0]], [lengths[8]], [160])
    text = report(sections(found))
    assert f"{lengths[0]} to 160 tokens (median {lengths[8]})" in text
    assert "Cut short: 1 text" in text
    others = [*texts(6, longest=120), "sadly " * 999]
    for each in (each for each in ran if each.backend in ("onnx-fp32", "openvino-fp32")):
        named = exported(found, each, out, server)("named", others)
        assert named["logits"] == pytest.approx(np.array(list(map(logits, others))), abs=1e-3)


def test_sorted_batches_keep_their_labels_and_an_export_keeps_the_order(
    measure, server, reviews, tmp_path
):
    model, data, own, logits = reviews
    found = measure(model, "onnx-fp32", data=data, sort_by_length=True, out=tmp_path / "run.json")
    assert (found.rows[1].quality.f1, found.rows[1].params["lengths"]["sorted"]) == (1, True)
    call = exported(found, found.rows[1], tmp_path / "run.json", server)
    assert call("predict", own) == ["abc"[logits(text).argmax()] for text in own]


def test_compiled_code_gets_a_few_buckets(build_context, reviews):
    from photofinish.backends._common.cuda import per_shape

    model, data, *_ = reviews
    build, target = build_context(model, "compile-fp32", batch_size=2, data=data)
    lengths = [each["input_ids"].shape[1] for each in target.buckets]
    assert 1 < len(lengths) <= 4
    assert lengths[-1] == POSITIONS
    module, made = build.module(), []

    def trace(example):
        made.append(example["input_ids"].shape[1])
        graph = torch.export.export(module, tuple(example.values())).module()
        return lambda inputs: graph(*inputs.values())

    function = per_shape(trace, target.buckets[:2])
    for example in target.buckets[:2]:
        torch.testing.assert_close(function(example)[0], module(*example.values())[0])
    assert made == lengths[:2]


def test_an_input_shape_or_a_model_that_reads_its_padding_keeps_one_length(
    measure, reviews, tmp_path
):
    model, data, own, _ = reviews
    (fixed,) = measure(model, "eager-fp32", data=data, input_shape=(12,)).rows
    assert ("lengths" in fixed.params, fixed.params["input_shapes"]["input_ids"]) == (False, [12])
    assert fixed.params["cut"] == sum(len(text.split()) > 10 for text in own)
    (tmp_path / "bag.py").write_text(
        "import torch\n"
        "class Bag(torch.nn.EmbeddingBag):\n"
        "    def forward(self, input_ids, attention_mask):\n"
        "        return super().forward(input_ids)\n"
        "def build(): return Bag(20, 3)\n"
    )
    (bag,) = measure(f"{tmp_path}/bag.py:build", "eager-fp32", data=data, tokenizer=model).rows
    assert ("lengths" in bag.params, bag.params["input_shapes"]["input_ids"]) == (False, [128])


def test_a_varying_number_of_boxes_is_checked_scored_and_exported(api, tmp_path):
    class Finder(torch.nn.Module):
        def forward(self, x):
            return [{"scores": each[each > 0], "places": (each > 0).nonzero()} for each in x]

    def right_counts(outputs, labels):
        return np.mean(
            [len(found) == count for found, count in zip(outputs[0], labels, strict=True)]
        )

    x = torch.randn(24, 9, generator=torch.Generator().manual_seed(0))
    options = {"batch_sizes": 4, "device": "cpu", "threads": 1, "iterations": 2, "final_pairs": 0}
    found = api.benchmark(
        Finder(), x, labels=(x > 0).sum(1), metric=right_counts, backends="onnx-fp32", **options
    )
    assert [(r.status, r.quality.agreement, r.quality.deciding.value) for r in found.rows] == [
        ("ok", 1, 1)
    ] * 2
    assert (
        found.pick(backends="onnx-fp32", export=tmp_path / "deploy").export["error_from_row"] == 0
    )


@pytest.mark.quick
def test_compare_says_when_two_runs_timed_other_lengths():
    sizes = {"axes": ["tokens"], "min": [4], "median": [17], "max": [100]}
    old = results(row("base", params={"input_shapes": {"ids": [128]}}))
    new = results(row("base", params={"input_shapes": {"ids": [128]}, "lengths": sizes}))
    text = compare.report(compare.changes(old, new, 5), old, new, rematched=False)
    assert "on one shape, 128, and is now timed on examples of 4 to 100 tokens (median 17)" in text
