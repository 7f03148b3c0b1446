"""Find the fastest way to run a model that still gives the right answers."""

from pathlib import Path

__version__ = "0.1.0"

from photofinish.api import Benchmark, benchmark, estimate, train
from photofinish.errors import InputError, Unavailable
from photofinish.interfaces import (
    Backend,
    Build,
    Decoding,
    Examples,
    LanguageModel,
    Layer,
    Loaded,
    Model,
    ModelRequest,
    Target,
    Variant,
)
from photofinish.registry import register_backend, register_language_model, register_model
from photofinish.report.pick import Pick

__all__ = [
    "Backend",
    "Benchmark",
    "Build",
    "Decoding",
    "Examples",
    "InputError",
    "LanguageModel",
    "Layer",
    "Loaded",
    "Model",
    "ModelRequest",
    "Pick",
    "Target",
    "Unavailable",
    "Variant",
    "benchmark",
    "estimate",
    "register_backend",
    "register_language_model",
    "register_model",
    "train",
]

# A wheel holds backends/ and models/ inside this package; a checkout holds them beside it.
if not (Path(__file__).parent / "backends").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
