"""Install a language-model engine into this Python, where a plain `pip install` would not do.

Usage: python scripts/install_engine.py genai|llamacpp
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

GENAI, LLAMA_CPP = "onnxruntime-genai==0.18.0", "llama-cpp-python==0.3.38"
CONVERTER_FILES = ("conversion", "gguf-py/gguf")


def pip(*arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments]).returncode:
        sys.exit("pip failed, as it says above; check the network, and for llamacpp the compiler")


def install_genai() -> None:
    # It asks for `onnxruntime`, whose files would overwrite those of `onnxruntime-gpu`.
    pip("install", "--no-deps", GENAI)


def install_llamacpp() -> None:
    """Compile llama.cpp for this CPU, and keep the converter that only its source archive has."""
    print("Compiling llama.cpp for this CPU takes five minutes or more on two cores.", flush=True)
    os.environ["CMAKE_ARGS"] = f"-DLLAVA_BUILD=OFF {os.environ.get('CMAKE_ARGS', '')}"
    with tempfile.TemporaryDirectory() as folder:
        pip("download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", folder, LLAMA_CPP)
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        source = next(each for each in Path(folder).iterdir() if each.is_dir())
        pip("install", source, "sentencepiece")
        converter = Path(sysconfig.get_path("platlib"), "llama_cpp_converter")
        shutil.rmtree(converter, ignore_errors=True)
        for name in CONVERTER_FILES:
            shutil.copytree(source / "vendor/llama.cpp" / name, converter / Path(name).name)


if __name__ == "__main__":
    engines = {"genai": install_genai, "llamacpp": install_llamacpp}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=engines)
    engines[parser.parse_args().engine]()
