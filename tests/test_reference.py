"""Test that rows and exports are checked against the model as the user gave it."""

import dataclasses
import importlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT
from torch import nn
from torch.utils._pytree import tree_leaves

from photofinish import InputError
from photofinish.datasets.store import write_store
from photofinish.errors import RowFailure
from photofinish.loading.modules import Flat
from photofinish.request import Origin
from photofinish.runs.export import export
from photofinish.scenarios.inference.frozen import frozen_in_trace
from photofinish.scenarios.inference.padding import find_padding

sys.path.append(str(ROOT / "tests/plugins"))
from awkward_models import CountsInABuffer, Mixture, RunningTotal, Scorer, Tagger, Translator

QUICK = {"batch_sizes": [4], "iterations": 2, "final_pairs": 0, "device": "cpu", "threads": 1}
FEATURES = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
SEEDS = range(int(os.environ.get("PHOTOFINISH_TEST_SEEDS", "12")))
NET = """
import pathlib, torch
class Config:
    temperature = 1.0
SHIFT = float(pathlib.Path(__file__).with_name("shift.txt").read_text())
def squash(scores):
    return scores
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
    def forward(self, x):
        return squash(super().forward(x)) / Config.temperature + SHIFT
READY, TABLE = False, None
class Lazy(Net):
    def forward(self, x):
        global READY, TABLE
        if not READY:
            READY, TABLE = True, torch.ones(2**17)
        return super().forward(x) * TABLE[0]
def cooled():
    Config.temperature = 0.1
    return Net()
def patched():
    global squash
    squash = torch.tanh
    return Net()
"""


@pytest.fixture
def benchmark(api):
    def benchmark(model, data=FEATURES, backends=("onnx-fp32",), **options):
        return api.benchmark(model, data, backends=backends, **QUICK | options)

    return benchmark


@pytest.fixture
def net_file(tmp_path):
    (tmp_path / "shift.txt").write_text("0")
    (file := tmp_path / "tempered.py").write_text(NET)
    return file


@pytest.fixture
def net(net_file, monkeypatch):
    monkeypatch.syspath_prepend(net_file.parent)
    yield importlib.import_module("tempered")
    del sys.modules["tempered"]


def predictor_in(folder):
    return runpy.run_path(str(folder / "predict.py"))["Predictor"]()


def answers(folder, inputs):
    inputs = inputs.double() if inputs.is_floating_point() else inputs
    return predictor_in(folder)([{"x": row} for row in inputs.numpy()])


def export_last(results, folder, server):
    origin = Origin(results=results, path=folder / "run.json")
    return export(results.rows[-1], origin, folder / "deploy", True, server)


def test_a_model_that_needs_float64_gets_no_fp32_winner(benchmark):
    model = Scorer(lambda stamps, net: net(stamps - 2e9)).double()
    results = benchmark(model, FEATURES.double() + 2e9)
    assert {row.status for row in results.rows} == {"unavailable"}
    assert "computes in float64" in results.rows[0].reason
    assert not results.pick()
    assert next(model.parameters()).dtype == torch.float64


def test_float64_inputs_of_an_fp32_model_are_kept_for_the_reference(benchmark):
    model = Scorer(lambda stamps, net: net((stamps - 2e9).float()))
    assert benchmark(model, FEATURES.double() + 2e9).rows[0].status == "unavailable"


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_model_that_fp32_suits_is_measured_and_its_types_are_named(benchmark, dtype):
    kind = getattr(torch, dtype)
    rows = benchmark(Scorer(lambda x, net: net(x)).to(kind), FEATURES.to(kind)).rows
    assert [row.status for row in rows] == ["ok", "ok"]
    assert f"checked against the model in {dtype}" in rows[0].params["baseline"]


def test_complex_weights_keep_their_imaginary_part(benchmark, tmp_path):
    model = Scorer(lambda x, net: net((x * net.turn).imag))
    model.net.register_buffer("turn", torch.tensor(1j))
    benchmark(model, backends=["eager-fp32"]).pick(export=tmp_path / "deploy")
    assert answers(tmp_path / "deploy", FEATURES)[0] == pytest.approx(
        model.net(FEATURES).detach().numpy(), abs=1e-5
    )


@pytest.mark.parametrize("backend", ["onnx-fp32", "eager-fp32"])
def test_a_setting_made_after_the_import_reaches_rows_and_exports(
    benchmark, net, tmp_path, backend
):
    model = net.cooled()
    benchmark(model).pick(export=tmp_path / "deploy", backends=[backend])
    expected = (FEATURES @ model.weight.T + model.bias).detach().numpy() * 10
    assert answers(tmp_path / "deploy", FEATURES)[0] == pytest.approx(expected, abs=1e-4)


def test_a_copy_that_answers_differently_from_the_live_module_is_refused(benchmark, net):
    with pytest.raises(InputError, match="another model would be measured"):
        benchmark(net.patched())


def test_what_a_builder_sets_reaches_the_rows_or_is_refused(measure, net_file, server):
    options = {"input_shape": (8,), "out": net_file.with_name("run.json")}
    results = measure(f"{net_file}:cooled", "onnx-fp32", **options)
    assert export_last(results, net_file.parent, server)["error_from_baseline"] < 1e-5
    with pytest.raises(InputError, match="another model would be measured"):
        measure(f"{net_file}:patched", "onnx-fp32", input_shape=(8,))


def test_a_file_that_the_model_reads_is_part_of_its_identity(measure, net_file, server):
    name, out = f"{net_file}:Net", net_file.with_name("run.json")
    first = measure(name, "onnx-fp32", input_shape=(8,), out=out)
    net_file.with_name("shift.txt").write_text("0.3")
    again = measure(name, "onnx-fp32", input_shape=(8,)).rows[-1]
    assert (again.status, again.build_cached) == ("ok", False)
    with pytest.raises(InputError, match="differs in its outputs"):
        export_last(first, net_file.parent, server)
    with pytest.raises(InputError, match="in its outputs"):
        measure(name, "torchscript-fp32", input_shape=(8,), out=out)


def test_an_export_is_held_against_the_outputs_that_were_measured(measure, server, tmp_path):
    (file := tmp_path / "conv.py").write_text(
        "from torch.nn import *\n"
        "def build(): return Sequential(Conv1d(2, 8, 3), ReLU(), Flatten(), Linear(24, 4))\n"
    )
    rng = np.random.default_rng(0)
    for name in ("data", "calibration"):
        np.savez(tmp_path / f"{name}.npz", input=rng.standard_normal((16, 2, 5), np.float32))
    files = {"data": f"{tmp_path}/data.npz", "calibration_data": f"{tmp_path}/calibration.npz"}
    results = measure(f"{file}:build", "onnx-int8", out=tmp_path / "run.json", **files)
    assert export_last(results, tmp_path, server)["error_from_row"] == 0
    baseline, row = results.rows
    other = dataclasses.replace(row, outputs=baseline.outputs)
    with pytest.raises(RowFailure, match="against the measured row"):
        export_last(dataclasses.replace(results, rows=[baseline, other]), tmp_path, server)
    np.savez(files["calibration_data"], input=9 * rng.standard_normal((16, 2, 5), np.float32))
    with pytest.raises(InputError, match="differs in calibration_data"):
        export_last(results, tmp_path, server)


def test_a_script_with_its_class_in_main_can_resume(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch, photofinish\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x) * 2\n"
        "torch.manual_seed(0)\n"
        f"photofinish.benchmark(Net(8, 4), torch.randn(8, 8), backends=['eager-fp32'], "
        f"out='run.json', resume=True, **{QUICK})\n"
    )
    for _ in range(2):
        done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
    assert len(json.loads((tmp_path / "run.json").read_text())["rows"]) == 1


def test_a_padded_taggers_right_rows_pass(benchmark):
    torch.manual_seed(0)
    tokens = torch.randint(1, 20, (16, 9)).tril(1)
    row = benchmark(Tagger(), tokens).rows[-1]
    assert (row.status, row.warnings) == ("ok", [])
    assert row.quality.output_error < 1e-5


def test_only_the_outputs_that_follow_the_masked_input_get_its_padding(tmp_path):
    mask = np.tril(np.ones((6, 6), np.int64))
    inputs = {"input_ids": mask * 3, "attention_mask": mask, "decoder_input_ids": mask * 0 + 2}
    store, _ = write_store(tmp_path / "inputs", range(6), lambda _: inputs)
    outputs = [np.empty((6, 6, 3))] * 2
    assert list(find_padding(Translator(), store, outputs)) == [1]


def test_a_flag_does_not_reach_a_worker_without_the_table_that_it_stands_for(measure, net_file):
    assert measure(f"{net_file}:Lazy", "eager-fp32", input_shape=(8,)).rows[0].status == "ok"


def test_harmless_habits_of_real_code_do_not_stop_a_model(measure, server, tmp_path):
    name = f"{ROOT}/tests/plugins/awkward_models.py:idiomatic"
    options = {"input_shape": (8,), "batch_sizes": (1,), "out": tmp_path / "run.json"}
    results = measure(name, "torchscript-fp32", **options)
    assert [row.status for row in results.rows] == ["ok", "ok"]
    assert export_last(results, tmp_path, server)["error_from_baseline"] < 1e-5


def test_a_random_model_is_said_to_be_so_and_no_variant_is_blamed(benchmark):
    model = Scorer(lambda x, net: net(x + 0.3 * torch.randn_like(x)))
    results = benchmark(model)
    assert [row.status for row in results.rows] == ["ok", "ok"]
    assert all("is random" in row.warnings[0] and row.quality.unchecked for row in results.rows)


def test_a_model_with_state_is_measured_and_exported_from_the_state_it_came_in(benchmark, tmp_path):
    results = benchmark(model := RunningTotal())
    assert not model.total.any()
    baseline, traced = results.rows
    assert "keeps state" in baseline.warnings[0]
    assert (baseline.status, traced.status) == ("ok", "wrong")
    assert "does not follow it" in traced.reason
    assert "keeps state" in results.pick(export=tmp_path / "deploy").export["warnings"][0]
    expected = torch.cat([model(batch) for batch in FEATURES.split(4)]).detach().numpy()
    assert answers(tmp_path / "deploy", FEATURES)[0] == pytest.approx(expected, abs=1e-5)


def test_a_trace_that_carries_the_state_on_is_right(benchmark):
    rows = benchmark(CountsInABuffer(), backends=["torchscript-fp32"]).rows
    assert [(row.status, row.quality.output_error) for row in rows] == [("ok", 0)] * 2
    assert "keeps state" in rows[1].warnings[0]


def test_a_model_that_changes_its_input_gets_a_copy(benchmark):
    rows = benchmark(Scorer(lambda x, net: net(x.mul_(1e9).sign())), iterations=20).rows
    assert [row.status for row in rows] == ["ok", "ok"]
    assert "changes its input x" in rows[0].warnings[0]


def test_a_frozen_branch_that_matters_makes_the_traced_rows_wrong(benchmark):
    model = Scorer(lambda x, net: net(-x if x.max() > 8 else x))
    line = model.finish.__code__.co_firstlineno
    eager, *traced = benchmark(model, backends=["onnx-fp32", "torchscript-fp32"]).rows
    assert (eager.status, eager.warnings) == ("ok", [])
    for row in traced:
        assert row.status == "wrong"
        assert f"test_reference.py:{line}" in row.reason
        assert "multiplied by 10" in row.reason


def test_a_frozen_branch_beyond_reach_is_named_in_the_pick_and_the_export(benchmark, tmp_path):
    model = Scorer(lambda x, net: net(-x if x.max() > 1e6 else x))
    chosen = benchmark(model).pick(backends=["onnx-fp32"], export=tmp_path / "deploy")
    files = (tmp_path / "deploy" / name for name in ("README.md", "predict.py", "export.json"))
    for text in (str(chosen), *map(Path.read_text, files)):
        assert f"reference.py:{model.finish.__code__.co_firstlineno}" in text


@pytest.mark.parametrize(
    ("finish", "frozen"),
    [
        (lambda x, net: net(x) / x.max().item(), True),
        (lambda x, net: net(x) + torch.from_numpy(x.numpy()[:, :4]), True),
        (lambda x, net: net(x) * len(x[x > 9]), True),
        (lambda x, net: net(x) * (2 if x[x > 9].numel() else 1), True),
        (lambda x, net: net(x) * (2 if torch.equal(x, x.abs()) else 1), True),
        (lambda x, net: net(x) * torch.tensor([x.max()]), True),
        (lambda x, net: net(x) * (2 if torch.zeros(2, 8).copy_(x).max() > 9 else 1), True),
        (lambda x, net: net(x) if x.shape[1] == 8 and x.size(0) > 0 else x, False),
        (lambda x, net: net(x) * float(net[0].bias.max()), False),
        (lambda x, net: net(x) * (2 if torch.ones_like(x).all() else 1), False),
        (lambda x, net: net(torch.where(x > 0, x, x.clamp(max=x.mean()))), False),
    ],
)
def test_only_what_depends_on_the_data_counts_as_frozen(finish, frozen):
    with torch.no_grad():
        module = Flat(Scorer(finish).requires_grad_(False), ["x"])
        warning, _ = frozen_in_trace(module, {"x": FEATURES[:2]}, repeatable=True)
    assert (warning or "").startswith("Tracing froze") == frozen


def test_a_row_that_misses_a_rare_class_is_not_sound(benchmark):
    # One scale for the whole batch rounds the small flag in the second feature away.
    model = nn.Linear(2, 2)
    model.load_state_dict(
        {"weight": torch.tensor([[0, 0], [0, 2.0]]), "bias": torch.tensor([1, 0])}
    )
    labels = torch.arange(5000) % 1000 == 7
    features = torch.stack([torch.full((5000,), 1000.0), labels.float()], dim=1)
    results = benchmark(model, features, ["dynamic-int8"], labels=labels.long(), examples=64)
    baseline, quantized = (row.quality for row in results.rows)
    assert (baseline.f1, baseline.examples) == (1, 64)
    assert quantized.f1 == pytest.approx(0.5, abs=0.001)
    assert results.pick().backend == "eager-fp32"


@pytest.mark.parametrize("seed", SEEDS)
def test_no_export_is_both_free_of_warnings_and_wrong(benchmark, tmp_path, seed):
    model = Mixture(seed).requires_grad_(False)
    backend = "torchscript-fp32" if seed % 4 == 3 else "onnx-fp32"
    results = benchmark(model, model.inputs(16), [backend])
    chosen = results.pick(backends=[backend], export=tmp_path / "deploy")
    if model.is_plain:
        assert chosen.export["warnings"] == []
    if not chosen:
        assert "float64" in results.rows[-1].reason or "froze" in results.rows[-1].reason
    elif not chosen.export["warnings"]:
        for scale in (1, 30, 10_000):
            inputs = model.inputs(4, scale)
            pairs = zip(
                answers(tmp_path / "deploy", inputs), tree_leaves(model(inputs)), strict=True
            )
            for ours, theirs in pairs:
                share = 0.05 if model.dtype == torch.bfloat16 else 1e-3
                theirs = theirs.double().numpy()
                size = np.abs(
                    theirs[theirs != float(torch.tensor(model.fill or 0).to(model.dtype))]
                )
                assert ours == pytest.approx(theirs, rel=share, abs=share * size.max())


@pytest.mark.parametrize("model", ["digits-vit", "lstm", ":tiny_bert", ":tiny_gpt2", ":residual"])
def test_ordinary_models_get_no_warning(measure, model):
    rows = measure(model, "torchscript-fp32", random_weights=True, examples=4).rows
    assert [(row.status, row.warnings) for row in rows] == [("ok", [])] * 2


def test_an_export_takes_a_lone_item_names_its_outputs_and_loads_at_once(benchmark, tmp_path):
    model = Scorer(lambda x, net: (net(x), x * 2))
    benchmark(model).pick(backends=["onnx-fp32"], export=(folder := tmp_path / "deploy"))
    assert runpy.run_path(str(folder / "predict.py"))["OUTPUTS"] == ["output_0", "output_1"]
    predictor = predictor_in(folder)
    (folder / "model.onnx").unlink()
    assert predictor({"x": FEATURES[0].numpy()})[1] == pytest.approx(FEATURES[:1].numpy() * 2)


def test_a_library_outside_site_packages_is_not_taken_for_the_users_code(
    benchmark, tmp_path, monkeypatch
):
    (record := tmp_path / "libraries/locking-1.dist-info").mkdir(parents=True)
    (record / "RECORD").write_text("locking.py,,\n")
    (record.parent / "locking.py").write_text(
        "import threading, torch\nLOCK = threading.Lock()\nclass Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n        with LOCK:\n            return super().forward(x)\n"
    )
    monkeypatch.syspath_prepend(record.parent)
    results = benchmark(importlib.import_module("locking").Net(8, 4), backends=["eager-fp32"])
    assert results.pick(export=tmp_path / "deploy").export["error_from_baseline"] == 0
    del sys.modules["locking"]


@pytest.mark.parametrize("inputs", [FEATURES.to("meta"), FEATURES.to_sparse()])
def test_inputs_without_dense_values_get_a_message(benchmark, inputs):
    with pytest.raises(InputError, match="give dense tensors"):
        benchmark(nn.Linear(8, 4), inputs)


def test_classes_may_come_as_an_array(benchmark):
    names = np.array(["w", "x", "y", "z"])
    model = nn.Linear(8, 4)
    labels = names[model(FEATURES).argmax(1)]
    assert (
        benchmark(model, labels=labels, classes=names, backends=["eager-fp32"]).rows[0].quality.f1
        == 1
    )


def test_a_limit_that_cannot_be_applied_is_refused_before_anything_is_measured(benchmark):
    with pytest.raises(InputError, match=r"--max-f1-drop cannot be applied .* labelled --data"):
        benchmark(nn.Linear(8, 4), max_f1_drop=0.001)


def test_a_model_that_never_finishes_building_runs_out_of_time(measure, tmp_path, monkeypatch):
    (file := tmp_path / "stuck.py").write_text("import time\ndef build(): time.sleep(600)\n")
    monkeypatch.setattr("photofinish.runs.run.MIN_PREPARE_S", 0)
    with pytest.raises(RowFailure, match="prepare step took over 1 s; raise --timeout"):
        measure(f"{file}:build", "eager-fp32", timeout_s=1)
