"""The installed libraries: their versions, whether they fit together, and how to get the rest."""

import contextlib
import functools
import platform
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

import photofinish

PACKAGES = (
    *("torch", "torchvision", "transformers", "timm", "diffusers", "triton"),
    *("onnx", "onnxruntime", "onnxruntime-gpu", "openvino"),
    *("tensorrt", "tensorrt-cu12", "tensorrt-cu13", "tensorrt-rtx-cu12", "tensorrt-rtx-cu13"),
    *("torch-tensorrt", "nvidia-modelopt"),
    *("onnxruntime-genai", "llama-cpp-python"),
)


@functools.cache
def versions() -> dict[str, str]:
    found = {"photofinish": photofinish.__version__, "python": platform.python_version()}
    return found | {package: known for package in PACKAGES if (known := _version(package))}


def unmet_requirement(package: str) -> str | None:
    """Describe the first requirement of an installed package that is not met, if there is one."""
    for needed in map(Requirement, (_version(package) and requires(package)) or ()):
        if needed.marker and not needed.marker.evaluate({"extra": ""}):
            continue
        found = _version(needed.name)
        if found is None or not needed.specifier.contains(found, prereleases=True):
            wanted = f"{package} {_version(package)} needs {needed.name}{needed.specifier}"
            return f"{wanted}, and {found or 'none'} is installed"
    return None


def is_older(package: str, minimum: str) -> bool:
    """Return whether a package is installed in a version before `minimum`."""
    found = _version(package)
    return found is not None and Version(found) < Version(minimum)


def install_extra(name: str) -> str:
    """Return the advice on installing a missing or mismatched extra, for the end of a message."""
    if (Path(__file__).parents[2] / "scripts/setup.sh").exists():
        return f"run `bash scripts/setup.sh {name}` in photofinish's folder"
    return f"run `pip install '.[{name}]'` in a clone of photofinish"


def install_engine(name: str) -> str:
    """Return the advice on installing a language-model engine, for the end of a message."""
    if (Path(__file__).parents[2] / "scripts/setup.sh").exists():
        return install_extra(name)
    return f"run `python scripts/install_engine.py {name}` in a clone of photofinish"


def _version(package: str) -> str | None:
    with contextlib.suppress(PackageNotFoundError):
        return version(package)
    return None
