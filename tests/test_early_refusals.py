"""Test that bad input is refused before PyTorch loads, in the words that a worker would use."""

import json
import os
import subprocess
import sys

import pytest
from conftest import ROOT

from photofinish import InputError
from photofinish.request import Request
from photofinish.runs import early_refusals
from photofinish.runs.early_refusals import refuse_early
from photofinish.runs.plugin_names import names

CASES = [
    ("digits", {"data": "nowhere"}),
    ("cnn", {"calibration_data": "nowhere.csv"}),
    ("digits", {"weights": "nowhere.pt"}),
    ("nowhere.py:build", {}),
    ("nowhere.onnx", {}),
    ("nowhere.pt2", {}),
    ("digits", {"metric": "f2"}),
    ("digits", {"backends": "onxx-fp32"}),
    ("resnet81", {}),
]
SCRIPT = """
import contextlib, io, json, pathlib, sys
import photofinish
from photofinish.cli.commands import main

def forbid_a_server(event, arguments):
    assert event != "subprocess.Popen" or sys.executable not in arguments[1], arguments

def refusal(*words):
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        assert main(words) == 2
    return printed.getvalue().removeprefix("photofinish: ").strip()

sys.addaudithook(forbid_a_server)
for model, options in json.loads(sys.argv[1]):
    lines = [f"{key} = {value!r}" for key, value in (options | {"models": model}).items()]
    pathlib.Path("sweep.toml").write_text("\\n".join(["[[run]]", *lines]))
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    try:
        photofinish.benchmark(model, **options)
    except photofinish.InputError as error:
        found = [refusal("run", model, *flags), refusal("run", "--config=sweep.toml"), str(error)]
        print(json.dumps(found))
assert "no file nowhere.py" in refusal("estimate", "nowhere.py:build")
assert "no file or folder" in refusal("train", "digits", "--data=nowhere")
assert "torch" not in sys.modules
"""


def test_bad_input_is_refused_without_pytorch_as_a_worker_would(server, measure, tmp_path):
    names(server)
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps(CASES)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for (model, options), line in zip(CASES, done.stdout.splitlines(), strict=True):
        rest = {key: value for key, value in options.items() if key != "backends"}
        with pytest.raises(InputError) as refused:
            measure(model, options.get("backends", "eager-fp32"), **rest)
        # Only the workers have the tests' own metric.
        assert json.loads(line) == [str(refused.value).replace(", top2", "")] * 3


@pytest.mark.quick
def test_a_missing_file_is_refused_early_only_if_no_other_model_could_run(tmp_path):
    (tmp_path / "here.onnx").touch()
    here, gone = (Request(models=(n,), folder=str(tmp_path)) for n in ("here.onnx", "gone.onnx"))
    refuse_early([gone, here])
    refuse_early([Request(models=("timm:resnet18.pt",))])
    refuse_early([Request(models=("a.onnx",), live="yes")])
    with pytest.raises(InputError, match=r"there is no file gone\.onnx"):
        refuse_early([gone, Request(models=("here.onnx",))])


@pytest.mark.quick
def test_what_a_third_partys_plug_in_may_know_is_left_to_the_workers(monkeypatch):
    request = Request(models=("cnn",), metric="theirs", weights="imagenet")
    with pytest.raises(InputError, match="there is no metric 'theirs'"):
        refuse_early([request])
    monkeypatch.setattr(early_refusals, "third_party_plugins", lambda: ["their_package.model"])
    refuse_early([request])
