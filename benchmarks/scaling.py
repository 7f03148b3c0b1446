"""Check that ten times the examples take at most ten times as long and twice the memory."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from torch import nn

from benchmarks.harness import finish
from photofinish.storage import cache

COUNTS = (500, 5000)
MB = 2**20


def classifier() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 2, 7, stride=4), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def segmenter() -> nn.Module:
    """Build a model whose outputs are as large as its inputs."""
    return nn.Conv2d(3, 3, 3, padding=1)


def images(folder: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    for index in range(count):
        (class_folder := folder / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((320, 240)).save(class_folder / f"{index}.jpg")
    return folder / "images"


def arrays(folder: Path, count: int) -> Path:
    np.savez(
        path := folder / "inputs.npz", np.random.default_rng(0).random((count, 3, 224, 224), "f")
    )
    return path


def timed(model: str, data: Path, *more: str) -> tuple[float, float]:
    """Return a run's seconds and the peak MB of all its processes, with shared pages once."""
    options = ["--examples=all", "--backends=onnx-fp32", "--batch-sizes=16", "--final-pairs=0"]
    options += ["--device=cpu", f"--data={data}", f"--out={data.parent / 'run.json'}"]
    command = [sys.executable, "-m", "photofinish", "run", model, *options, *more]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                processes = [run, *run.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in processes))
            time.sleep(0.2)
    if run.returncode:
        sys.exit(f"the run of {model} failed")
    return time.perf_counter() - start, peak / MB


def compared(few: tuple[float, float], many: tuple[float, float]) -> list[object]:
    """Return the cells for two runs' seconds and MB, and whether they meet the target."""
    cells = [f"{before:.0f} → {after:.0f}" for before, after in zip(few, many, strict=True)]
    return [*cells, many[0] <= 10 * few[0] and many[1] < 2 * few[1]]


def main() -> None:
    lines = []
    for function, write in (("classifier", images), ("segmenter", arrays)):
        found = []
        for count in COUNTS:
            with cache.scratch() as folder:
                found.append(timed(f"{__file__}:{function}", write(folder, count)))
        lines.append([f"{function} on {write.__name__}", *compared(*found)])
    finish([f"{COUNTS[0]} → {COUNTS[1]} examples", "seconds", "MB"], lines)


if __name__ == "__main__":
    main()
