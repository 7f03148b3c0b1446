"""Runs a short benchmark on the oldest Transformers and ONNX Runtime that pyproject.toml allows.

Usage: .venv/bin/python scripts/check_oldest_versions.py

The old versions, and the dependencies that must change with them, go into `.oldest-versions`,
which then comes first on the import path. The environment itself is left as it is.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
OVERLAY = ROOT / ".oldest-versions"
PACKAGES = ("transformers", "onnxruntime", "onnxruntime-gpu")
PIP = (sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check")
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 300}
LANGUAGE_MODEL = SIZES | {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "intermediate_size": 128,
    "max_position_embeddings": 64,
}
MODELS = f"""
import torch
from torch import nn
from transformers import BertConfig, BertForSequenceClassification


def transformer():
    config = BertConfig(**{SIZES!r}, intermediate_size=128, initializer_range=0.1, num_labels=8)
    mask = (torch.arange(16) < torch.randint(4, 17, (32, 1))).long()
    ids = torch.randint(1, 300, (32, 16)) * mask
    return BertForSequenceClassification(config), dict(input_ids=ids, attention_mask=mask)


def cnn():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 8)), torch.randn(32, 3, 8, 8)
"""
# Each command's own arguments, and the variants that it must measure.
BENCHMARKS = (
    ("run small.py:transformer", ("eager-fp32", "dynamic-int8", "onnx-fp32", "onnx-int8")),
    ("run small.py:cnn", ("eager-fp32", "onnx-int8")),
    (
        "generate llama --random-weights --prompt-tokens 8 --new-tokens 4",
        ("eager-fp32", "dynamic-int8"),
    ),
)
SHORT = "--device cpu --batch-sizes 2 --threads 1 --rounds 2 --iterations 2 --final-pairs 0"


def oldest_versions() -> dict[str, str]:
    """Reads the lower bounds. Markers leave the one ONNX Runtime package of this platform."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return {
        each.name: next(bound.version for bound in each.specifier if bound.operator == ">=")
        for each in map(Requirement, project["dependencies"])
        if each.name in PACKAGES and (each.marker is None or each.marker.evaluate())
    }


def install(versions: dict[str, str]) -> None:
    """Asks pip what it would change in this environment, and installs that into the overlay."""
    pins = [f"{name}=={version}" for name, version in versions.items()]
    stamp = OVERLAY / "installed-for"
    wanted = f"{sys.version} {pins}\n{(ROOT / 'poetry.lock').read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    shutil.rmtree(OVERLAY, ignore_errors=True)
    report = subprocess.check_output([*PIP, "--dry-run", "--report", "-", *pins])
    changes = [each["metadata"] for each in json.loads(report)["install"]]
    exact = [f"{each['name']}=={each['version']}" for each in changes]
    print(f"Installing {', '.join(exact)} into {OVERLAY.name}", flush=True)
    subprocess.run([*PIP, "--no-deps", "--target", OVERLAY, *(exact or pins)], check=True)
    stamp.write_text(wanted)


def problems_of(
    arguments: str, variants: tuple[str, ...], versions: dict[str, str], folder: Path
) -> list[str]:
    """Runs one benchmark, and describes whatever in its result file is not as it should be."""
    out = folder / "results.json"
    out.unlink(missing_ok=True)
    command = f"{arguments} {SHORT} --backends {','.join(variants)} --out {out.name}"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(OVERLAY), str(ROOT)]),
        "PHOTOFINISH_CACHE": str(folder / "cache"),
        "HF_HUB_OFFLINE": "1",
    }
    done = subprocess.run(
        [sys.executable, "-m", "photofinish", *command.split()],
        cwd=folder,
        env=environment,
        stdout=subprocess.DEVNULL,
    )
    problems = [f"it ended with status {done.returncode}"] if done.returncode else []
    if not out.exists():
        return [*problems, "it wrote no result file"]
    results = json.loads(out.read_text())
    rows = results["rows"]
    for row in rows:
        if row["status"] != "ok":
            problems.append(f"{row['backend']} is {row['status']}: {row.get('reason')}")
    measured = {row["backend"] for row in rows}
    problems += [f"{name} has no row" for name in variants if name not in measured]
    (machine,) = results["machines"].values()
    for name, version in versions.items():
        found = machine["versions"].get(name, "0")
        if Version(found) != Version(version):
            problems.append(f"it ran on {name} {found}, not {version}")
    return problems


def main() -> None:
    versions = oldest_versions()
    install(versions)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "small.py").write_text(MODELS)
        (folder / "llama").mkdir()
        (folder / "llama/config.json").write_text(json.dumps(LANGUAGE_MODEL))
        problems = [
            f"photofinish {arguments}: {problem}"
            for arguments, variants in BENCHMARKS
            for problem in problems_of(arguments, variants, versions, folder)
        ]
    if problems:
        sys.exit("\n".join(problems))
    print("Every row is ok on", ", ".join(" ".join(each) for each in versions.items()))


if __name__ == "__main__":
    main()
