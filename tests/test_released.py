"""Test that the first release's interface and files, kept in `formats/`, still work."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import interface
import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from photofinish import registry
from photofinish.cli import commands

FORMATS = Path(__file__).with_name("formats")
RELEASED = json.loads((FORMATS / "interface.json").read_text())
PREDICT = """
import json, sys
sys.modules["photofinish"] = None
import numpy as np, predict
items = [{"x": np.float32(i)} if isinstance(i, list) else i for i in json.load(sys.stdin)]
print(json.dumps(predict.Predictor()(items)[0].tolist()))
"""
SIGNALS = np.random.default_rng(1).standard_normal((7, 2, 6), np.float32)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMATS / "1/project", tmp_path / "project"))


def predicted(folder, items):
    command = [sys.executable, "-c", PREDICT]
    done = subprocess.run(
        command, cwd=folder, input=json.dumps(items), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return np.array(json.loads(done.stdout))


def true_scores():
    weights = {name: torch.from_numpy(each) for name, each in np.load("weights.npz").items()}
    hidden = torch.conv1d(torch.from_numpy(SIGNALS), weights["conv.weight"], weights["conv.bias"])
    return (hidden.relu().mean(2) @ weights["head.weight"].T + weights["head.bias"]).numpy()


def test_every_released_call_still_fits_its_signature():
    current = interface.signatures()
    assert RELEASED["signatures"].keys() <= current.keys()
    for name, released in RELEASED["signatures"].items():
        positional = [each[0] for each in released if each[1].startswith("POSITIONAL")]
        assert [each[0] for each in current[name]][: len(positional)] == positional, name
        kinds = {each[0]: each[1] for each in current[name]}
        assert all(kinds.get(each[0]) == each[1] for each in released), name
        required = [{each[0] for each in side if each[2]} for side in (current[name], released)]
        assert required[0] <= required[1], name


def test_every_released_flag_is_still_taken():
    current = interface.flags()
    for flag, (count, choices) in RELEASED["flags"].items():
        assert current[flag][0] == count, flag
        assert set(choices) <= set(current[flag][1]), flag


def test_every_released_variant_and_model_keeps_its_name():
    assert set(RELEASED["variants"]) <= set(registry.variants())
    names = {name for each in registry.models() for name in (each.name, *each.aliases)}
    assert set(RELEASED["models"]) <= names


def test_a_released_result_file_is_reported_picked_and_compared(project, capsys):
    assert commands.main(["report", "run.json"]) == 0
    assert "0.9257" in capsys.readouterr().out
    assert commands.main(["pick", "run.json", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["backend"] == "onnx-fp32"
    assert commands.main(["compare", "run.json", "run.json"]) == 0


@pytest.mark.parametrize(("backend", "tolerance"), [("onnx-fp32", 1e-4), ("onnx-int8", 0.3)])
def test_a_released_result_file_still_exports(project, shared_server, backend, tolerance):
    assert commands.main(["pick", "run.json", "--backends", backend, "--export", "deploy"]) == 0
    assert predicted("deploy", SIGNALS.tolist()) == pytest.approx(true_scores(), abs=tolerance)


def test_a_released_result_file_of_texts_exports_with_its_padding(project, shared_server):
    assert commands.main(["pick", "text-run.json", "--export", "deploy"]) == 0
    texts = ["the plot", "sadly the acting sadly"]
    tokens = AutoTokenizer.from_pretrained("sentiment")(texts, padding=True, return_tensors="pt")
    logits = AutoModelForSequenceClassification.from_pretrained("sentiment")(**tokens).logits
    assert predicted("deploy", texts) == pytest.approx(logits.detach().numpy(), abs=1e-3)
    assert json.loads(Path("deploy/tokenizer.json").read_text())["padding"]["strategy"] == {
        "Fixed": 128
    }


@pytest.mark.parametrize("name", ["onnx-export", "eager-export"])
def test_a_released_export_still_runs_and_can_be_replaced(project, shared_server, name):
    if name == "eager-export" and sys.version_info[:2] != (3, 11):
        pytest.skip("its pickle holds bytecode of Python 3.11")
    shutil.unpack_archive(f"{name}.zip", name)
    assert predicted(name, SIGNALS.tolist()) == pytest.approx(true_scores(), abs=1e-4)
    if name == "onnx-export":
        assert commands.main(["pick", "run.json", "--export", name, "--overwrite"]) == 0
