"""Chooses the options of ONNX Runtime's CUDA provider for a model with convolutions, by trial."""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from photofinish import Target
from photofinish.interfaces import Inputs
from photofinish.quality.distances import outputs_agree
from photofinish.results.stats import digits

from .graphs import MODEL_FILE, load

CHOICES: dict[str, dict[str, int]] = {
    "defaults": {},
    "prefer_nhwc": {"prefer_nhwc": 1},
    "prefer_nhwc, fuse_conv_bias": {"prefer_nhwc": 1, "fuse_conv_bias": 1},
}
# The defaults get this many seconds, and any other choice a multiple of what they took.
FIRST_LIMIT_S, LIMIT_FACTOR = 120, 3
TOLERANCE = 0.05
PROGRAM = Path(__file__).with_name("cuda_trial.py")


def has_convolutions(graph: Path) -> bool:
    return any(node.op_type in ("Conv", "ConvTranspose") for node in load(graph).graph)


def fastest_options(graph: Path, target: Target, example: Inputs, graphed: bool) -> dict[str, Any]:
    """Return the chosen `provider_options`, and each choice's time or what ruled it out."""
    common = {"device_id": target.device.index or 0, "enable_cuda_graph": int(graphed)}
    times_ms: dict[str, float] = {}
    faults, expected, limit_s = {}, None, FIRST_LIMIT_S
    with tempfile.TemporaryDirectory() as folder:
        inputs, result = Path(folder, "inputs.npz"), Path(folder, "result.npz")
        arrays: dict[str, Any] = {name: each.numpy() for name, each in example.items()}
        np.savez(inputs, **arrays)
        for name, options in CHOICES.items():
            arguments = [graph / MODEL_FILE, inputs, json.dumps(common | options), limit_s, result]
            start = time.perf_counter()
            command = [sys.executable, "-P", str(PROGRAM), *map(str, arguments)]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            took_s = time.perf_counter() - start
            if done.returncode:
                cause = done.stderr.strip().rpartition("\n")[2][:200] or "it crashed"
                faults[name] = f"stopped after {limit_s} s" if took_s >= limit_s else cause
                if expected is None:
                    break
                continue
            found = dict(np.load(result))
            if expected is None:
                expected, limit_s = found["output"], math.ceil(LIMIT_FACTOR * took_s)
            if outputs_agree(found["output"], expected, TOLERANCE):
                times_ms[name] = digits(float(found["ms"]), 3)
            else:
                faults[name] = "other outputs"
    best = min(times_ms, key=times_ms.__getitem__, default="defaults")
    return {"provider_options": CHOICES[best], "option_trials_ms": times_ms | faults}
