"""Test the training scenario."""

import copy
import json
import time

import language
import pandas
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from photofinish import InputError
from photofinish.cli.commands import main
from photofinish.loading.modules import calibrate_batch_norm
from photofinish.results.schema import PHASES
from photofinish.scenarios.training.figures import CHECKED_STEPS

QUICK = {"batch_sizes": [4], "final_pairs": 0, "device": "cpu", "rounds": 2, "threads": 1}


@pytest.fixture
def train(measure):
    return lambda *arguments, **options: measure(
        *arguments, scenario="training", **{"preflight": True} | options
    )


def by_name(results):
    return {row.backend: row for row in results.rows}


@pytest.mark.quick
def test_a_step_is_the_callers_own_loop_and_leaves_their_model_alone(api):
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))
    x, y = torch.randn(1, 5).repeat(8, 1), torch.randn(1, 2).repeat(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    before = copy.deepcopy(model.state_dict())
    given = {"labels": y, "loss": nn.SmoothL1Loss(), "optimizer": optimizer}
    (row,) = api.train(model, x, no_advice=True, **given, **QUICK).rows
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    losses = []
    for _ in range(CHECKED_STEPS):
        optimizer.zero_grad()
        (loss := given["loss"](model(x), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert row.quality.losses == pytest.approx(losses, rel=1e-3)
    assert (row.ran["optimizer"], row.params["loss"]) == ("SGD", "SmoothL1Loss")
    assert row.epoch_s == pytest.approx(8 / row.throughput, rel=1e-3)
    # Each layer has three products, but the first has two, since its input needs no gradient.
    assert row.work.flops == 2 * 4 * (2 * 5 * 7 + 3 * 7 * 2)


def test_each_variant_runs_as_named_and_learns_like_the_baseline(train, tmp_path):
    names = ["eager-bf16", "eager-fp16+fused", "eager-fp32+checkpointing", "eager-fp32+workers2"]
    options = {"random_weights": True, "seq_len": (12,), "workers": (0,)}
    rows = by_name(train(language.folder("llama", tmp_path), *names, "eager-tf32", **options))
    assert rows.pop("eager-tf32").status == "unavailable"
    assert {row.status for row in rows.values()} == {"ok"}
    plain, bf16, scaled, checkpointed, _ = (rows[name] for name in ["eager-fp32", *names])
    assert plain.quality.losses == sorted(plain.quality.losses, reverse=True)
    assert checkpointed.quality.losses == plain.quality.losses != bf16.quality.losses
    assert (checkpointed.ran["checkpointed_blocks"], bf16.ran["autocast"]) == (2, "bf16")
    assert (scaled.ran["fused"], scaled.ran["loss_scale"] > 1) == (True, True)
    assert plain.tokens_per_s == pytest.approx(12 * plain.throughput, rel=1e-3)
    assert list(plain.phases_ms) == list(PHASES)


def test_random_weights_leave_batch_norm_as_it_trains():
    module = nn.Sequential(nn.BatchNorm1d(3, momentum=0.3))
    calibrate_batch_norm(module, {"input": torch.full((4, 3), 5.0)})
    assert (module[0].momentum, module[0].running_mean.tolist()) == (0.3, [5, 5, 5])


def test_a_compiled_step_learns_like_the_eager_one(train):
    plain, compiled = train(":linear", "compile-fp32").rows
    assert compiled.quality.losses == pytest.approx(plain.quality.losses, rel=1e-3)
    assert compiled.ran["graphs"] >= 1


@pytest.mark.parametrize(
    ("model", "variant", "reason"),
    [
        (":overflows_fp16", "eager-fp16", "its loss is not finite from step 1 on"),
        (":drifts_under_autocast", "eager-bf16", "its loss parts from the baseline's"),
    ],
)
def test_a_variant_that_learns_something_else_is_wrong(model, variant, reason, train):
    plain, row = train(model, variant).rows
    assert (plain.status, row.status) == ("ok", "wrong")
    assert reason in row.reason


def test_an_option_that_would_change_nothing_is_unavailable(train):
    names = ("eager-fp32+checkpointing", "eager-fp32+nhwc", "eager-fp32+fused")
    _, *rows = train(":linear", *names, optimizers=("rmsprop",)).rows
    assert [row.status for row in rows] == ["unavailable"] * 3


def test_a_slow_loader_is_found_and_its_remedy_is_measured(api):
    class Slow(Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            time.sleep(0.02)
            return torch.full((8,), index / 40), index % 3

    results = api.train(nn.Linear(8, 3), DataLoader(Slow(), batch_size=7), **QUICK)
    (row,) = results.rows
    (advice,) = row.diagnosis.advice
    assert row.phases_ms["data"] >= 4 * 20
    assert (row.diagnosis.bound, advice.backend) == ("input", "eager-fp32+workers2")
    assert advice.gain.low <= advice.gain.value <= advice.gain.high
    assert "eager-fp32 at batch 4 is input-bound" in results.to_markdown()


def test_the_search_for_a_batch_size_survives_running_out_of_memory(train):
    results = train(":fits_100", batch_sizes="auto")
    assert (results.searches[0].largest, "oom" in results.searches[0].limit) == (96, True)
    assert {row.status for row in results.rows} == {"ok"}


def test_saved_programs_train(train, tmp_path):
    module = nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 4))
    torch.jit.save(torch.jit.script(module), tmp_path / "a.pt")
    torch.export.save(torch.export.export(module, (torch.ones(4, 6),)), tmp_path / "a.pt2")
    first, second = (
        train(str(tmp_path / name), input_shape=(6,)).rows[0].quality.losses
        for name in ("a.pt", "a.pt2")
    )
    assert first == second
    assert first[-1] < first[0]


def test_one_package_holds_the_model_the_loss_and_the_optimizer(train, tmp_path):
    (package := tmp_path / "project").mkdir()
    (package / "__init__.py").write_text("MIN_LOSS = 100\n")
    (package / "losses.py").write_text(
        "from . import MIN_LOSS\ndef loss(outputs, _): return MIN_LOSS + outputs.square().mean()\n"
    )
    (package / "net.py").write_text(
        "from torch import nn, optim\n"
        "def build(): return nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))\n"
        "def optimizer(parameters): return optim.Adagrad(parameters)\n"
    )
    alone, row = train(
        f"{package}/net.py:build",
        loss=f"{package}/losses.py:loss",
        optimizers=(f"{package}/net.py:optimizer",),
        input_shape=(6,),
        batch_sizes=(1, 4),
    ).rows
    assert row.ran["optimizer"] == "Adagrad"
    assert row.quality.losses[0] == pytest.approx(101, abs=0.01)
    # The batch norm cannot learn from one example, but batch 4 is still diagnosed.
    assert (alone.status, row.diagnosis is None) == ("failed", False)


def test_every_command_reads_training_rows(train, tmp_path, capsys):
    out, traces = tmp_path / "training.json", tmp_path / "traces"
    options = {"out": out, "epoch_samples": 3_600_000}
    plain, _ = train(":residual", "eager-fp32+fused", profile=traces, **options).rows
    assert train(":residual", "eager-fp32+fused", **options).rows[0] == plain
    events = json.loads(min(traces.glob("*.json")).read_text())["traceEvents"]
    assert set(PHASES) < {each["name"] for each in events}
    assert main(["report", str(out), "--price-per-hour=1000"]) == 0
    assert "Cost of an epoch" in capsys.readouterr().out
    assert (
        main(["report", str(out), "--price-per-hour=1000", f"--out={tmp_path / 'rows.csv'}"]) == 0
    )
    table = pandas.read_csv(tmp_path / "rows.csv")
    assert table["backward_ms"][0] == plain.phases_ms["backward"]
    assert table["cost_per_epoch"][0] == pytest.approx(1e6 / plain.throughput, rel=1e-3)
    assert main(["compare", str(out), str(out)]) == 0
    assert "eager-fp32+fused" in capsys.readouterr().out
    assert main(["pick", str(out), f"--export={tmp_path / 'export'}"]) == 2
    assert "training" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["onnx-int8"], {}, "there is no training variant 'onnx-int8'; write eager- or compile-"),
        (["eager-fp32+fast"], {}, r"there is no training option \+fast"),
        ([], {"loss": "hinge"}, "there is no loss 'hinge'; give cross-entropy"),
        ([], {"seq_len": (4,), "image_size": (4,)}, "each set the input's shape; give one"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_its_cure(names, options, message, train):
    with pytest.raises(InputError, match=message):
        train(":linear", *names, **options)


@pytest.mark.gpu
def test_training_on_a_gpu_is_estimated_and_split_into_its_phases(measure):
    names = ("eager-tf32", "eager-fp16+fused", "eager-bf16+checkpointing")
    options = {"random_weights": True, "devices": ("cuda",), "batch_sizes": (8,)}
    for row in measure(
        "gpt2", *names, scenario="training", preflight=True, conditions=True, **options
    ).rows:
        assert (row.status, row.diagnosis is None) == ("ok", False)
        assert min(row.phases_ms[name] for name in ("forward", "backward", "optimizer")) > 0
        estimated_mb = row.estimate_bytes["total"] / 2**20
        assert estimated_mb == pytest.approx(row.memory_mb.max_allocated, rel=0.03)
