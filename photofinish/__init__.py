"""Find the fastest way to run a model that still gives the right answers."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from photofinish.api import Benchmark, benchmark, capacity, estimate, train
    from photofinish.errors import InputError, Unavailable
    from photofinish.interfaces import (
        Backend,
        Build,
        Decoding,
        Engine,
        EngineBuild,
        EngineTarget,
        Examples,
        LanguageModel,
        Layer,
        Loaded,
        Metric,
        Model,
        ModelRequest,
        Session,
        Target,
        Variant,
    )
    from photofinish.registry import (
        register_backend,
        register_language_model,
        register_metric,
        register_model,
    )
    from photofinish.report.pick import Pick
else:
    # The public names are imported on first use, so that the command line handles Ctrl-C at once.
    def __getattr__(name: str) -> object:
        if name in __all__:
            for module in ("errors", "interfaces", "registry", "report.pick", "api"):
                if name in (found := vars(import_module(f"{__name__}.{module}"))):
                    return found[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]


__all__ = [
    "Backend",
    "Benchmark",
    "Build",
    "Decoding",
    "Engine",
    "EngineBuild",
    "EngineTarget",
    "Examples",
    "InputError",
    "LanguageModel",
    "Layer",
    "Loaded",
    "Metric",
    "Model",
    "ModelRequest",
    "Pick",
    "Session",
    "Target",
    "Unavailable",
    "Variant",
    "benchmark",
    "capacity",
    "estimate",
    "register_backend",
    "register_language_model",
    "register_metric",
    "register_model",
    "train",
]

# A wheel holds backends/ and models/ inside this package; a checkout holds them beside it.
if not (Path(__file__).parent / "backends").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
