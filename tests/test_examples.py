"""Test the files in `examples/`, and the contents of the wheel."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
SLEEPER = """
import time, torch

class Net(torch.nn.Module):
    def forward(self, x):
        time.sleep({})
        return x
"""


def run(*command, cwd, status=0, **variables):
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.mark.hub
@pytest.mark.parametrize("script", ["sentence_embeddings.py", "onnx_file.py"])
@pytest.mark.slow
def test_a_script_gives_a_table_and_a_pick(tmp_path, script):
    output = run(sys.executable, EXAMPLES / script, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert re.search(r"\| onnx-fp32 +\| +\**1\.0000 \(", output)
    assert re.search(r"\| onnx-int8 +\| +0\.9\d+ \(", output)
    assert "the lowest latency" in output


@pytest.mark.slow
def test_the_notebook_gives_a_table_a_pick_and_an_export(tmp_path):
    shell = (
        "import json, sys; from IPython.core.interactiveshell import InteractiveShell\n"
        "shell = InteractiveShell.instance()\n"
        "for cell in json.load(open(sys.argv[1]))['cells'][1:]:\n"
        "    shell.run_cell(''.join(cell['source'])).raise_error()"
    )
    variables = {"IPYTHONDIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    output = run(
        sys.executable, "-c", shell, EXAMPLES / "notebook.ipynb", cwd=tmp_path, **variables
    )
    assert re.search(r"\| eager-fp32 +\| +\**0\.9", output)
    assert "the lowest latency" in output
    assert (tmp_path / "deploy/predict.py").is_file()


@pytest.mark.slow
def test_the_ci_job_fails_when_the_model_gets_slower(tmp_path):
    (tmp_path / "models.py").write_text(SLEEPER.format(0.02))
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "base"]):
        run("git", *words, cwd=tmp_path)
    (tmp_path / "models.py").write_text(SLEEPER.format(0.1))
    options = "--input-shape 4 --backends eager-fp32 --batch-sizes 8 --examples 8 --device cpu"
    command = ("bash", EXAMPLES / "ci/check.sh", "HEAD", "models.py:Net", *options.split())
    output = run(*command, cwd=tmp_path, status=1, PAIRS="3")
    assert "**slower**" in output
    assert "from a rematch" in output
    steps = yaml.safe_load((EXAMPLES / "ci/benchmark.yml").read_text())["jobs"]["compare"]["steps"]
    assert (tmp_path / steps[-1]["with"]["path"] / "report.html").is_file()


def test_the_wheel_claims_one_name_and_holds_the_plug_ins_and_templates(tmp_path):
    if not (poetry := ROOT / ".venv/bin/poetry").exists():
        pytest.skip("Poetry is not installed")
    run(poetry, "build", "--format=wheel", f"--output={tmp_path}", cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"photofinish"}
    needed = (
        "backends/_onnx/export.py",
        "models/onnx_file.py",
        "report/templates/page.js",
        "scenarios/inference/predict.py.in",
    )
    assert {f"photofinish/{name}" for name in needed} < set(names)
