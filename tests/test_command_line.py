"""Test the shell scripts, and the commands' messages and exit statuses."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from photofinish.cli.commands import main
from photofinish.system import doctor

ROOT = Path(__file__).parents[1]


def shell(command, folder, **variables):
    done = subprocess.run(
        command, shell=True, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_script_runs_from_anywhere_and_its_next_commands_work(tmp_path):
    if not (ROOT / ".venv/installed-from").exists():
        pytest.skip("the script would install .venv first")
    (folder := tmp_path / "my folder").mkdir()
    done = shell(
        f"bash '{ROOT}/run_benchmark.sh' --backends onnx-fp32 --device cpu --final-pairs 0",
        folder,
        MODEL_NAME="digits",
        BATCH_SIZES="1, 8",
        N_RUNS="21",
        PHOTOFINISH_HOME=str(tmp_path / "my home"),
    )
    (path,) = (tmp_path / "my home/results").iterdir()
    document = json.loads(path.read_text())
    assert document["format"] == 1
    assert [row["batch_size"] for row in document["rows"]] == [1, 1, 8, 8]
    assert len(document["rows"][1]["speedup"]["round_ratios"]) == 22
    assert " left)" in done.stderr
    assert "Batch 8: " in done.stdout
    assert f"Results: {path}" in " ".join(done.stdout.replace("\\", "").split())

    commands = done.stdout.partition("Results: ")[2].replace("\\\n", "").splitlines()[-2:]
    again, picked = (shell(command, folder).stdout for command in commands)
    assert "**Verdict.**" in again
    assert "the lowest latency" in picked
    converter = f"'{sys.executable}' '{ROOT}/convert_results_json_to_markdown.py'"
    assert shell(converter, folder, PHOTOFINISH_HOME=str(path.parents[1])).stdout == again


@pytest.mark.parametrize("gpus", ["GPU 0: NVIDIA L4", "No devices were found"])
def test_set_up_tries_tensorrt_once_beside_a_gpu_and_carries_on_if_that_fails(tmp_path, gpus):
    """The script runs in a copy that is already set up, with a fake `nvidia-smi` and Poetry."""
    for name in ("scripts/setup.sh", "poetry.lock", "pyproject.toml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    programs = {
        "bin/nvidia-smi": f"echo {gpus}",
        ".venv/bin/python": "",
        ".venv/poetry/bin/python": 'echo "$@" >>calls; exit 1',
    }
    for name, body in programs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    stamp = 'echo "$PWD $(cat poetry.lock pyproject.toml | cksum)" >.venv/installed-from'
    command = f"touch calls; {stamp}; bash scripts/setup.sh && bash scripts/setup.sh"
    done = shell(command, tmp_path, PATH=f"{tmp_path}/bin:{os.environ['PATH']}")
    tries = (tmp_path / "calls").read_text().count("--extras tensorrt")
    assert tries == done.stderr.count("bash scripts/setup.sh tensorrt") == gpus.startswith("GPU")


def test_a_model_that_cannot_be_built_does_not_stop_the_next(shared_server, tmp_path, capsys):
    options = ["--backends=eager-fp32", "--batch-sizes=64", f"--out={tmp_path}/out.json"]
    assert main(["run", "nowhere.py:build", "digits", *options]) == 2
    output = capsys.readouterr()
    assert "Batch 64: eager-fp32" in output.out
    assert "no file nowhere.py" in output.err


def test_a_run_that_measures_nothing_exits_with_1(shared_server, tmp_path, capsys):
    assert main(["run", "digits", "--device=cuda:63", f"--out={tmp_path}/out.json"]) == 1
    assert "No variant can be recommended" in capsys.readouterr().out


@pytest.mark.parametrize(
    "option",
    [
        "--batch-sizes=0",
        "--batch-sizes=1,x",
        "--batch-sizes=,",
        "--device=tpu",
        "--examples=-1",
        "--timeout=nan",
        "--max-f1-drop=2",
        "--final-pairs=1",
        "--prune=20",
        "--label-map=missing.json",
        "--std=0",
        "--prune-method=random",
        "--calibration-method=best",
    ],
)
@pytest.mark.quick
def test_a_bad_option_exits_with_2(option, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["run", "digits", option])
    assert stopped.value.code == 2
    assert f"argument {option.split('=')[0]}" in capsys.readouterr().err


@pytest.mark.quick
def test_earlier_results_are_not_replaced_unasked(tmp_path, capsys):
    (out := tmp_path / "out.json").write_text("earlier")
    assert main(["run", "digits", "--out", str(out)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert main(["run", "digits", "--out", str(out), "--resume"]) == 2
    assert main(["run", "digits", "--out", str(out / "below.json")]) == 2
    assert out.read_text() == "earlier"


def test_a_report_without_a_file_says_what_to_do(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PHOTOFINISH_HOME", str(tmp_path))
    assert main(["report"]) == 2
    assert "run a benchmark first" in capsys.readouterr().err
    assert main(["report", "missing.json"]) == 2
    assert "missing.json" in capsys.readouterr().err


def test_doctor_names_what_is_missing_and_the_cure(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    lines = [line.split(maxsplit=2) for line in doctor.diagnosis().splitlines()]
    states = {line[0]: line[2] for line in lines if line[1:2] == ["cpu"]}
    missing = {f"compile-{precision}" for precision in ("fp32", "fp16", "bf16")}
    if not importlib.util.find_spec("openvino"):
        missing |= {"openvino-fp32", "openvino-int8"}
    if not importlib.util.find_spec("llama_cpp"):
        missing |= {"llamacpp-q8", "llamacpp-q4"}
        assert "bash scripts/setup.sh llamacpp" in states["llamacpp-q8"]
    if not importlib.util.find_spec("onnxruntime_genai"):
        missing |= {"onnx-int4"}
    assert {name for name, state in states.items() if state != "ready"} == missing
    assert "install g++" in states["compile-fp32"]
