"""Tells which names stand for a model's file, and finds such files. It imports no PyTorch."""

import re
from pathlib import Path

from photofinish.errors import InputError

is_onnx_file = re.compile(r"(?i).+\.onnx").fullmatch
is_torch_file = re.compile(
    r"(?i)(?!timm[:/].).+\.(pt2|pt|pth|ts|jit|torchscript|bin|ckpt|pkl|safetensors)"
).fullmatch


def existing_file(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"there is no file {name}; give its path from the current folder")
    return path
