"""Converts a checkpoint to GGUF with llama.cpp's own converter, and quantizes it.

The converter is in no wheel, so `scripts/install_engine.py` keeps it from the source archive.
"""

import ctypes
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from photofinish import Unavailable

PACKAGE = "llama_cpp_converter"


def is_installed() -> bool:
    return importlib.util.find_spec(PACKAGE) is not None


def _imported(name: str) -> Any:
    """Imports one of the converter's packages, which find each other by their own short names."""
    folder = next(iter(importlib.import_module(PACKAGE).__path__))
    if folder not in sys.path:
        sys.path.insert(0, folder)
    return importlib.import_module(name)


def knows(architecture: str) -> bool:
    return architecture in _imported("conversion").TEXT_MODEL_MAP


def convert(checkpoint: Path, file: Path) -> bool:
    """Writes the weights in FP32, and returns whether the file also holds the tokenizer.

    photofinish gives llama.cpp token ids, so a tokenizer that the converter lacks is left out.
    """
    conversion, has_tokenizer = _imported("conversion"), True
    settings = conversion.ModelBase.load_hparams(checkpoint, False)
    kind = conversion.get_model_class(settings["architectures"][0])
    model = kind(checkpoint, _imported("gguf").LlamaFileType.ALL_F32, file)
    write_vocabulary = model.set_vocab

    def set_vocab() -> None:
        nonlocal has_tokenizer
        try:
            write_vocabulary()
        except (NotImplementedError, FileNotFoundError):
            has_tokenizer = False
            model._set_vocab_none()
            model.gguf_writer.add_vocab_size(settings["vocab_size"])

    model.set_vocab = set_vocab
    model.write()
    return has_tokenizer


def quantize(source: Path, file: Path, kind: str, threads: int) -> None:
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), threads
    if llama_cpp.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(settings)):
        raise Unavailable(f"llama.cpp cannot quantize this model to {kind}; --verbose shows why")
