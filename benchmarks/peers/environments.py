"""Install each peer in a virtual environment of its own."""

import subprocess
import sys
import venv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers.sweeps import Command, Sweep, onnxruntime_script, optimum_benchmark

# pip takes the CPU build of this torch where its index has one.
SHARED = "torch==2.13.0 transformers==4.57.6 onnx==1.24.0 onnxruntime==1.32.0 numpy==2.4.6"


@dataclass(frozen=True, kw_only=True)
class Patch:
    file: str
    old: str
    new: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Peer:
    """Another benchmark tool. `main` names the function behind its command: `module:function`."""

    name: str
    packages: str
    main: str
    commands: Callable[[Sweep, Path], list[Command]]
    patches: tuple[Patch, ...] = ()


OPTIMUM = Peer(
    name="optimum-benchmark",
    packages=f"optimum-benchmark==0.6.0 {SHARED} optimum==2.1.0 optimum-onnx==0.1.0 "
    "optimum-intel==1.27.0 openvino==2026.5.1 nncf==3.4.0 accelerate==1.16.0 datasets==5.0.1 "
    "hydra-core==1.3.8 pillow==13.0.0",
    main="optimum_benchmark.cli:main",
    commands=optimum_benchmark,
    patches=(
        Patch(
            file="optimum_benchmark/backends/onnxruntime/utils.py",
            old="from optimum.pipelines import ORT_SUPPORTED_TASKS\n",
            new="from optimum.onnxruntime.pipelines import ORT_TASKS_MAPPING\n"
            'ORT_SUPPORTED_TASKS = {k: {"class": v} for k, v in ORT_TASKS_MAPPING.items()}\n',
            reason="it imports ORT_SUPPORTED_TASKS, which Optimum 2 has moved and renamed",
        ),
        Patch(
            file="optimum_benchmark/backends/onnxruntime/backend.py",
            old='"num_choices": 2}',
            new='"num_choices": 2, "height": 224, "width": 224}',
            reason="static INT8 finds no image size for a ResNet's calibration data",
        ),
    ),
)
ONNX_RUNTIME = Peer(
    name="onnxruntime-script",
    packages=f"{SHARED} onnxscript==0.7.2 psutil==7.2.2",
    main="onnxruntime.transformers.benchmark:main",
    commands=onnxruntime_script,
)
PEERS = (OPTIMUM, ONNX_RUNTIME)


def install(peer: Peer, environments: Path) -> Path:
    """Install the peer unless it is there, print its packages, and return its Python."""
    folder = environments.absolute() / peer.name
    python, record = folder / "bin" / "python", folder / "installed.txt"
    if not record.exists() or record.read_text() != peer.packages:
        print(f"Installing {peer.name} in {folder}", file=sys.stderr)
        venv.create(folder, symlinks=True, with_pip=True)
        pip = [str(python), "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, *peer.packages.split()], check=True, stdout=sys.stderr)
        record.write_text(peer.packages)
    (site,) = folder.glob("lib/python*/site-packages")
    pins = peer.packages.replace("-", "_").replace("==", "-").split()
    found = (next(site.glob(f"{pin}*.dist-info")).stem for pin in pins)
    print(f"{peer.name}: {', '.join(found)}")
    for patch in peer.patches:
        file = site / patch.file
        file.write_text(file.read_text().replace(patch.old, patch.new))
        print(f"  patched {patch.file}: {patch.reason}")
    return python
