"""Find the fastest way to run a model that still gives the right answers."""

from pathlib import Path

from photofinish.errors import InputError, Unavailable
from photofinish.interfaces import (
    Backend,
    Build,
    Examples,
    Loaded,
    Model,
    ModelRequest,
    Target,
    Variant,
)
from photofinish.registry import register_backend, register_model

__version__ = "0.1.0"
__all__ = [
    "Backend",
    "Build",
    "Examples",
    "InputError",
    "Loaded",
    "Model",
    "ModelRequest",
    "Target",
    "Unavailable",
    "Variant",
    "register_backend",
    "register_model",
]

# A wheel holds backends/ and models/ inside this package; a checkout holds them beside it.
if not (Path(__file__).parent / "backends").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
