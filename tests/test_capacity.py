"""Test `photofinish capacity` from its command to a served export, and the reports of its rows."""

import ast
import csv
import dataclasses
import io
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from encoders import save_encoder, texts
from rows import results, row, save
from transformers import pipeline

from benchmarks.served import serving
from photofinish import InputError
from photofinish.cli.commands import main
from photofinish.errors import RowFailure
from photofinish.report.page import page
from photofinish.report.sections import sections
from photofinish.request import Request
from photofinish.results.schema import Capacity, Latency, Limits, Trial, read_results
from photofinish.scenarios.capacity import candidates
from photofinish.scenarios.capacity.settings import Goal

# The limit is so loose, and the trials so short, that a busy machine changes only the figures.
SHORT = {"max_p99_ms": 2000, "trial_seconds": 0.02, "iterations": 2, "device": "cpu", "threads": 1}


def flags(options):
    return [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]


class DiesUnderLoad(torch.nn.Linear):
    """It ends its process when it is served in batches, but not in a row or one at a time."""

    def forward(self, values):
        if "predict" in sys.modules and len(values) > 1:
            os._exit(3)
        return super().forward(values)


class AddsItsBatch(torch.nn.Linear):
    def forward(self, values):
        return super().forward(values + values.mean(0))


class GainsFromBatches(torch.nn.Linear):
    def forward(self, values):
        time.sleep(0.002)
        return super().forward(values)


def served_rows(found):
    return [each for each in found.rows if each.scenario == "capacity"]


def test_the_winner_is_measured_exported_and_served_over_http(shared_server, tmp_path, capsys):
    pytest.importorskip("ray.serve")
    pytest.importorskip("fastapi")
    sentences, out, deploy = texts(24), tmp_path / "run.json", tmp_path / "deploy"
    save_encoder(model := tmp_path / "model")
    (data := tmp_path / "texts.csv").write_text("\n".join(["text", *sentences]))
    options = SHORT | {"backends": "eager-fp32", "batch_sizes": 8, "instances": 2, "data": data}
    command = ["capacity", str(model), *flags(options), "--out", str(out)]
    assert main([*command, "--rate", "1e7", "--price-per-hour", "2"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    found = served_rows(read_results(out))
    best = max(found, key=lambda each: each.requests_per_s)
    (baseline,) = (each for each in found if each.is_baseline)
    assert (baseline.params["instances"], baseline.batch_size) == (1, 1)
    assert {each.params["instances"] for each in found} == {1, 2}
    for each in found:
        assert each.capacity.low <= each.requests_per_s <= each.capacity.high
        assert each.capacity.trial in each.trials
        assert each.capacity.trial.requests >= 500
        assert each.latency_ms.p99 <= 2000
        assert len(each.ran["cpus"]) == each.params["instances"]
    assert f"need {int(np.ceil(1e7 / best.requests_per_s)):,} machines" in printed
    assert "A million requests cost" in printed
    assert "post-processing are inside" in printed

    assert main([*command, "--resume"]) == 0
    assert [e.trials for e in served_rows(read_results(out))] == [e.trials for e in found]
    # Whichever row won here, this file has only the one with the most settings to export.
    kept = max(found, key=lambda each: (each.params["instances"], each.batch_size))
    document = json.loads(out.read_bytes())
    document["rows"] = [e for e in document["rows"] if e["id"] == kept.id or not e["based_on"]]
    out.write_text(json.dumps(document))
    assert main(["pick", str(out), "--export", str(deploy)]) == 0
    facts = json.loads((deploy / "export.json").read_bytes())
    assert (facts["serving"]["instances"], "app.py" in facts["files"]) == (2, True)
    right = [each["label"] for each in pipeline("text-classification", str(model))(sentences)]
    bodies = [b"{not JSON", *(json.dumps(each).encode() for each in sentences)]
    with serving(deploy) as post, ThreadPoolExecutor(4) as clients:
        refusal, *answers = clients.map(post, bodies)
    assert answers == [(200, each) for each in right]
    assert refusal[0] == 400


def test_a_bad_request_of_arrays_fails_alone_and_a_fixed_batch_is_filled(api, tmp_path):
    pytest.importorskip("fastapi")
    module, inputs = torch.nn.Linear(3, 2).eval(), torch.randn(4, 3)
    torch.export.save(torch.export.export(module, (inputs,)), model := tmp_path / "fixed.pt2")
    found = api.capacity(model, backends="eager-fp32", instances=[1], **SHORT)
    assert found.pick(export=tmp_path / "deploy").batch_size == 4
    bodies = [b'{"x": [1]}', b"[1, 2, 3]", b'{"input": "/etc"}', b'{"input": [1, 2, 3]}']
    script = f"import app; found = app.Model().responses({bodies})\n"
    script += "print([[each.status_code, each.body.decode()] for each in found])"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "deploy")
    *refused, (status, answer) = ast.literal_eval(printed.decode())
    assert [each[0] for each in refused] == [400] * 3
    assert "'input': ['float32', [3]]" in refused[0][1]
    assert status == 200
    assert json.loads(answer) == pytest.approx(module(torch.tensor([1.0, 2, 3])).tolist(), abs=1e-5)


def test_a_limit_that_nothing_meets_gives_the_lowest_p99(api):
    options = SHORT | {"max_p99_ms": 0.001, "backends": "eager-fp32", "model_only": True}
    found = api.capacity(torch.nn.Linear(4, 3), torch.randn(16, 4), instances=[1], **options)
    (only,) = served_rows(found)
    assert (only.status, only.requests_per_s, only.params["processing"]) == ("ok", 0, "outside")
    assert only.latency_ms.p99 > 0.001
    assert "No setting meets the limit. The lowest p99 is" in found.to_markdown()
    assert not found.pick()
    assert {each.batch_size for each in found.rows} == {1}


@pytest.mark.parametrize(
    ("kind", "status", "reason"),
    [(DiesUnderLoad, "failed", "exited with code 3"), (AddsItsBatch, "wrong", "other requests")],
)
def test_a_fault_in_batches_fails_its_row_and_the_search_goes_on(api, kind, status, reason):
    torch.manual_seed(0)
    options = SHORT | {"backends": "eager-fp32", "batch_sizes": [16], "instances": [1]}
    options |= {"thorough": True, "final_pairs": 0, "outputs": "values"}
    found = api.capacity(kind(4, 3), torch.randn(32, 4), **options)
    single, batched = sorted(served_rows(found), key=lambda each: each.batch_size)
    assert (single.status, batched.status) == ("ok", status)
    assert reason in batched.reason
    assert found.pick().batch_size == 1


def test_a_winner_that_fails_its_repeated_trial_is_not_recommended(api, monkeypatch):
    def crash(*_):
        raise RowFailure("failed", "an instance crashed")

    monkeypatch.setattr("photofinish.scenarios.capacity.rate_search.RateSearch.repeat", crash)
    options = SHORT | {"backends": "eager-fp32", "batch_sizes": [16], "instances": [1]}
    options |= {"thorough": True, "final_pairs": 0, "outputs": "values"}
    found = api.capacity(GainsFromBatches(4, 3), torch.randn(32, 4), **options)
    assert "an instance crashed" in [each.reason for each in served_rows(found)]
    assert found.pick().batch_size == 1


@pytest.mark.gpu
def test_instances_share_a_gpu(api):
    options = SHORT | {"device": "cuda", "backends": "cudagraph-fp16", "instances": [2]}
    found = api.capacity(torch.nn.Linear(64, 3), torch.randn(64, 64), batch_sizes=[16], **options)
    assert {each.status for each in found.rows} == {"ok"}
    assert any(e.params["instances"] == 2 and e.requests_per_s for e in served_rows(found))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("resnet18", "add one, as in --max-p99-ms 100"),
        ("resnet18 --max-p99-ms 5 --ray local", "leave out --ray"),
    ],
)
def test_options_that_cannot_work_are_refused(words, message, capsys):
    assert main(["capacity", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_language_model_is_sent_to_generate(api):
    with pytest.raises(InputError, match="use `photofinish generate`"):
        api.capacity("gpt2", max_p99_ms=100, random_weights=True)


def timed(name, size, median_ms, **fields):
    speed = {"latency_ms": Latency(median=median_ms), "throughput": size * 1e3 / median_ms}
    return row(name, id=f"{name}{size}", batch_size=size, **speed | fields)


@pytest.mark.quick
def test_larger_batches_are_measured_only_for_variants_that_can_gain_from_them():
    measured = [timed("fast", 1, 10), timed("near", 1, 14), timed("slow", 1, 30)]
    measured.append(timed("unsound", 1, 2, f1=0.5))

    def worth(size, limit_ms=100):
        request = Request(models=(), own_options={"max_p99_ms": limit_ms})
        planned = (row(name, batch_size=size) for name in ("fast", "near", "slow", "unsound"))
        wanted = candidates.is_worth_measuring
        return [each.name for each in planned if wanted(each, measured, request, Limits())]

    assert (worth(4), worth(4, limit_ms=12)) == (["fast", "near"], ["fast"])
    measured += [timed("fast", 4, 40), timed("near", 4, 30)]
    assert worth(16) == ["near"]


@pytest.mark.quick
def test_a_batch_that_gains_nothing_in_one_process_is_still_tried_in_instances():
    measured = [timed("a", 1, 5), timed("a", 4, 21), timed("a", 16, 130)]
    assert [each.id for each in candidates.shortlist(measured, Goal(max_p99_ms=1e4))] == [
        "a1",
        "a4",
    ]


@pytest.mark.quick
def test_a_variant_that_is_unsound_in_small_batches_is_not_served_in_large_ones():
    measured = [timed("a", 1, 1, f1=0.5), timed("a", 4, 1), timed("b", 1, 9), timed("b", 4, 12)]
    sound = candidates.sound_rows(measured, Limits())
    assert [each.id for each in candidates.shortlist(sound, Goal(max_p99_ms=100))] == ["b4"]
    assert [each.id for each in candidates.shortlist(sound, Goal(max_p99_ms=1))] == ["b1", "b4"]


def holding(name, rate, instances=1, **fields):
    trial = Trial(rate=rate, requests=900, median_ms=5, p95_ms=20, p99_ms=40, met=True)
    own = {
        "scenario": "capacity",
        "params": {"max_p99_ms": 50.0, "instances": instances, "threads": 1, "max_wait_ms": 2.0},
        "requests_per_s": rate,
        "throughput": rate,
        "capacity": Capacity(value=rate, low=0.95 * rate, high=1.05 * rate, trial=trial),
        "trials": [trial, dataclasses.replace(trial, rate=1.2 * rate, p99_ms=90, met=False)],
        "latency_ms": Latency(median=rate / 10, p99=40),
    }
    return dataclasses.replace(row(name, **own | fields), speedup=None)


@pytest.mark.parametrize(("simulated", "is_doubted"), [(440, False), (900, True)])
def test_a_capacity_far_below_the_simulated_one_is_doubted(simulated, is_doubted, tmp_path, capsys):
    found = holding("base", 400)
    first = dataclasses.replace(found.trials[1], rate=simulated)
    found = dataclasses.replace(found, trials=[first, *found.trials])
    assert main(["report", save(tmp_path / "run.json", found)]) == 0
    assert ("Pauses of the machine" in capsys.readouterr().out) == is_doubted


@pytest.mark.quick
def test_pick_takes_the_sound_row_with_the_most_traffic_and_counts_machines(tmp_path, capsys):
    found = [holding("base", 50), holding("<b>", 400), holding("lossy", 900, 2, f1=0.5)]
    file = save(tmp_path / "run.json", *found)
    assert main(["pick", file, "--rate", "790"]) == 0
    printed = capsys.readouterr().out
    assert "<b> on cpu at 1 instance of 1 thread, batches of up to 4, waiting 2 ms has" in printed
    assert "790 requests/s need 2 machines, or 3 at the interval's low end." in printed
    assert "(900 requests/s): loses 0.4000 of F1" in printed
    assert main(["pick", file, "--max-p99-ms", "39"]) == 1
    capsys.readouterr()
    assert main(["report", file, "--format", "csv", "--price-per-hour", "3.6"]) == 0
    record = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))[1]
    assert (record["requests_per_s"], float(record["cost_per_million"])) == ("400.0", 2.5)
    html = page(sections(results(*found))).partition("<noscript>")[0]
    assert "Serve &lt;b&gt; as 1 instance" in html
    assert "Latency against load" in html


@pytest.mark.quick
@pytest.mark.parametrize(("rate", "status"), [(300, 1), (385, 0), (600, 0)])
def test_compare_sets_two_winners_against_each_other_whatever_their_settings(
    tmp_path, capsys, rate, status
):
    old = save(tmp_path / "old.json", holding("base", 50), holding("onnx", 400))
    new = save(tmp_path / "new.json", holding("base", 50), holding("other", rate, instances=2))
    assert main(["compare", old, new]) == status
    assert f"400 → {rate} requests/s" in capsys.readouterr().out


@pytest.mark.quick
def test_compare_says_when_the_limits_differ_and_a_verdict_when_time_ran_out(tmp_path, capsys):
    other = holding("onnx", 400, params={"max_p99_ms": 20.0})
    old = save(tmp_path / "old.json", row("base"), holding("onnx", 400))
    assert main(["compare", old, save(tmp_path / "new.json", row("base"), other)]) == 0
    assert (
        "no capacities were compared, since OLD has capacity at a p99 of 50"
        in capsys.readouterr().out
    )
    left_out = row("onnx", scenario="capacity", status="timeout", left_out=True, latency_ms=None)
    assert main(["report", save(tmp_path / "cut.json", left_out)]) == 0
    assert "The time budget ended before any setting" in capsys.readouterr().out
