"""Test what the verdict says to ship, and how sure it says that is."""

import dataclasses
import shlex
from pathlib import Path

import pytest
from rows import final, results, row

from photofinish.cli import parser
from photofinish.report.markdown import report
from photofinish.report.sections import sections
from photofinish.report.verdict import launch_bound, verdict_paragraphs
from photofinish.results.schema import (
    Diagnosis,
    Interval,
    Latency,
    Quality,
    Reading,
    read_results,
)

ROOT = Path(__file__).parents[1]
UNTIMED = dict.fromkeys(["latency_ms", "speedup", "memory_mb", "quality"])
STAND_IN = {"dataset": "crops of two sample photographs", "task": "image"}


def base(**fields):
    return row("eager-fp32", id="base", **fields)


def untimed(each):
    return dataclasses.replace(each, **UNTIMED)


def said(*rows, finals=(), **fields):
    (section,) = sections(dataclasses.replace(results(*rows, finals=finals), **fields))
    return verdict_paragraphs(section)


def scored(low, high):
    change = Interval(value=-0.002, low=low, high=high)
    return Quality(examples=900, f1=0.9, f1_change=change)


def on_stand_ins(params=None, **fields):
    loss = Interval(value=0.004, low=0.001, high=0.009)
    flipped = Quality(examples=128, agreement=0.95, estimated_loss=loss)
    fields["params"] = STAND_IN | (params or {})
    return [
        base(f1=None, **fields),
        row("onnx-fp32", 2, f1=None, **fields),
        row("onnx-int8", 5, quality=flipped, **fields),
        row("slow-int8", 1.5, quality=flipped, **fields),
    ]


def test_it_names_the_winner_the_baseline_the_cost_and_the_certainty():
    winner = row("int8", 4, quality=scored(-0.006, 0.002))
    assert said(base(), winner, row("b", 3.9), finals=[final("int8", "b", "int8")]) == [
        "Ship int8. Speed-up (95% interval) over the baseline, eager PyTorch in FP32:",
        "Batch 4: int8, 4.00× (3.96–4.04), 3.00 ms; won a tie-break with b.",
        "Quality: int8 changes F1 by -0.0020 (95% interval -0.0060 to +0.0020) on 900 examples; "
        "a loss of 0.01 is allowed.",
    ]


def test_an_interval_that_passes_the_limit_asks_for_more_examples():
    assert "more examples" in said(base(), row("int8", 4, quality=scored(-0.02, 0.01)))[-1]


def test_each_device_and_batch_size_has_its_own_winner():
    on_gpu = {"device": "cuda", "baseline_id": "gpu"}
    rows = [base(), row("a", 2), row("eager-fp32", id="gpu", **on_gpu), row("b", 3, **on_gpu)]
    lead, first, second, _ = said(*rows)
    assert lead.startswith("What to ship")
    assert lead.endswith("eager PyTorch in FP32 on the same device:")
    assert first.startswith("Batch 4 on cuda: b, 3.00×")
    assert second.startswith("Batch 4 on cpu: a, 2.00×")


def test_a_baseline_that_is_not_eager_pytorch_is_named_for_what_it_is():
    params = {"baseline": "eager-fp32, the TorchScript as it was given"}
    lead, *_ = said(base(params=params), row("a", 2, params=params))
    assert "eager-fp32 (the TorchScript as it was given)" in lead


def test_a_baseline_that_did_not_run_is_said_with_or_without_a_winner():
    failed = untimed(base(status="oom", reason="no memory"))
    assert said(failed) == [
        "No variant can be recommended.",
        "Batch 4: no winner, since the baseline ran out of memory.",
    ]
    alone = dataclasses.replace(row("small", 2), speedup=None)
    assert said(failed, alone)[1] == "Batch 4: small, 6.00 ms; the baseline ran out of memory."


@pytest.mark.parametrize(
    "params", [{"random_weights": True}, {"older_log": True}, {"dataset": "random tensors"}]
)
def test_a_winner_that_was_not_checked_is_never_said_to_be_ready_to_ship(params):
    text = " ".join(said(base(params=params), row("a", 2, params=params)))
    assert "The winner is a." in text
    assert "The quality is not checked: " in text
    assert "ship" not in text.lower()


def test_stand_in_data_names_the_winner_and_the_faster_row_that_real_data_could_confirm():
    rows = on_stand_ins({"checkpoint": "timm/resnet18.a1_in1k"})
    lead, *_, faster, command = said(*rows)
    assert lead.startswith("The winner is onnx-fp32.")
    assert faster.startswith("onnx-int8 is faster (5.00×), but agrees on 95.0% of predictions")
    assert "an estimated 0.004 of F1" in faster
    assert command == "photofinish run net --data imagenette --backends onnx-int8,onnx-fp32"
    text = report(sections(results(*rows)))
    assert "not sound" not in text
    assert "agrees 95.0%, est. loss 0.004 †" in text


@pytest.mark.parametrize("model", ["my models.py:build", "$(x);'y'.py:f", "-odd.py:f"])
def test_the_command_for_real_data_asks_for_the_same_model_again(model):
    request = {
        "weights": "a b.pt",
        "mean": [-0.5, 0.5, 0.5],
        "inputs": ["x=3,8,8", "y=2"],
        "batch_sizes": [4],
        "devices": ["cpu"],
        "calibration_methods": ["entropy"],
        "allow_pickle": True,
    }
    *_, faster, command = said(*on_stand_ins(model=model, request="r"), requests={"r": request})
    assert "in place of YOUR_DATA" in faster
    asked = parser.request_of(parser.parser().parse_args(shlex.split(command)[1:]))
    assert (asked.models, asked.backends) == ((model,), ("onnx-int8", "onnx-fp32"))
    for name, value in request.items():
        assert getattr(asked, name) == (tuple(value) if isinstance(value, list) else value)


def test_a_python_callers_module_gets_no_command():
    paragraphs = said(*on_stand_ins(request="r"), requests={"r": {"live": "yes"}})
    assert paragraphs[-1].endswith("pass your own examples and labels.")


@pytest.mark.parametrize(
    ("names", "words"), [("a", "a at batch 4"), ("abcdef", "6 of 7 rows, which might be faster")]
)
def test_one_line_says_what_the_time_budget_left_out(names, words):
    left = (untimed(row(name, status="timeout", left_out=True)) for name in names)
    line = said(base(), *left)[-1]
    assert line == f"The time budget left out {words}; --resume measures the rest."


@pytest.mark.parametrize(
    ("fields", "bound"),
    [
        ({"diagnosis": Diagnosis(bound="launch", evidence=[])}, True),
        ({"diagnosis": Diagnosis(bound="launch", evidence=[]), "device": "cpu"}, False),
        ({"diagnosis": Diagnosis(bound="launch", evidence=[]), "backend": "onnx-fp32"}, False),
        ({"diagnosis": Diagnosis(bound="compute", evidence=[])}, False),
        ({"telemetry": [Reading(time_s=0, utilization=0.75)]}, True),
        ({"telemetry": [Reading(time_s=0, utilization=0.95)]}, False),
        ({}, False),
    ],
)
def test_an_eager_baseline_on_a_gpu_can_be_bound_by_launches(fields, bound):
    baseline = base(**{"device": "cuda"} | fields)
    rows = [baseline, row("a", 4, device=baseline.device)]
    assert launch_bound(sections(results(*rows))[0].groups[0]) == bound
    assert ("a, 3.00 ms against 12.0 ms, 4.00×‡ (3.96–4.04)" in said(*rows)[1]) == bound


@pytest.mark.parametrize(
    ("times_ms", "bound"), [((3, 3.3, 12), [True, True, False]), ((3, 9, 30), [False] * 3)]
)
def test_without_a_diagnosis_a_time_that_ignores_the_batch_size_shows_launches(times_ms, bound):
    rows = [
        dataclasses.replace(
            base(device="cuda", batch_size=size, latency_ms=Latency(median=ms)),
            id=str(size),
            baseline_id=str(size),
        )
        for size, ms in zip((1, 16, 64), times_ms, strict=True)
    ]
    assert list(map(launch_bound, sections(results(*rows))[0].groups)) == bound


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("gpu-digits", True),
        ("generation-gpu-llama", True),
        ("gpu-transformers", False),
        ("generation-gpu-prefill", False),
    ],
)
def test_stored_rows_without_a_diagnosis_show_whether_launches_bind(name, bound):
    found = sections(read_results(ROOT / f"results/{name}.json"))
    assert {launch_bound(group) for each in found for group in each.groups} == {bound}
