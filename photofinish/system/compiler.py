"""Checks whether torch.compile can run on this machine, and whether it really did."""

import contextlib
import importlib.util
import os
import pkgutil
import shutil
import sysconfig
from pathlib import Path

from torch._dynamo.utils import counters
from torch._inductor import config

from photofinish.errors import Unavailable


def preload() -> None:
    """Import the compiler, in the fork server."""
    importlib.import_module("torch._inductor.compile_fx")
    # SymPy imports this on the compiler's first sum of symbols.
    importlib.import_module("sympy.tensor.tensor")


def hash_own_sources() -> None:
    """Have PyTorch and Triton hash their own files, in the fork server.

    Their cache keys hold these hashes, which would take every worker that compiles over a second.
    """
    for function in ("torch._inductor.codecache:torch_key", "triton.runtime.cache:triton_key"):
        # Triton may be absent, and other releases may keep these private functions elsewhere.
        with contextlib.suppress(ImportError, AttributeError):
            pkgutil.resolve_name(function)()


def why_unavailable(device: str) -> str | None:
    """Return why torch.compile cannot run on this type of device, or None if it can."""
    if device == "cuda" and not importlib.util.find_spec("triton"):
        return "torch.compile needs Triton on a GPU; run `pip install triton`"
    # Inductor writes C++ for a CPU; Triton builds a small launcher in C.
    variable, usual = ("CC", ("gcc", "clang")) if device == "cuda" else ("CXX", config.cpp.cxx)
    compilers = [os.environ[variable]] if variable in os.environ else filter(None, usual)
    if not any(shutil.which(compiler) for compiler in compilers):
        return f"torch.compile needs a C++ compiler; install g++, or point {variable} at one"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "torch.compile needs Python's headers; install them (python3-dev on Debian)"
    return None


def captured_graphs() -> dict[str, int]:
    """Count the captured graphs and graph breaks, and refuse a model that would run eagerly."""
    if not (graphs := counters["stats"]["unique_graphs"]):
        raise Unavailable("torch.compile captured no graph of this model, so it would run eagerly")
    if any("recompile_limit" in reason for reason in counters["unimplemented"]):
        raise Unavailable("torch.compile hit its recompile limit, so part would run eagerly")
    return {"graphs": graphs, "graph_breaks": sum(counters["graph_break"].values())}
