"""Imports the large libraries that only some models need. The fork server calls these functions.

A library that a row's worker imported for itself would cost seconds in every worker, and would
count as the model's memory.
"""

import importlib
import importlib.util
import sys
from typing import Any

from photofinish.system.own_code import is_installed

OTHER_LIBRARIES = ("timm", "torchvision", "pandas", "sklearn.datasets", "sklearn.model_selection")


def import_transformers() -> None:
    """Import the parts of Transformers that all its models share, and adjust its masks."""
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer  # noqa: F401
    from transformers.modeling_layers import GradientCheckpointingLayer  # noqa: F401
    from transformers.modeling_utils import PreTrainedModel  # noqa: F401

    from photofinish.loading import attention_masks  # noqa: F401

    # Importing this model makes Transformers look for a flash-attention kernel on the Hub, and
    # remember the answer. That must happen here, where `hub_kernels.guarded` refuses the request.
    importlib.import_module("transformers.models.gpt_neo.modeling_gpt_neo")


def import_all() -> None:
    """Import every library, for code that is not photofinish's own and so may use any of them.

    This must happen before such code runs. Imported by a user's file, Transformers would escape
    the guard on Hub kernels, and a library could take a file beside the model for its own module.
    """
    import_transformers()
    for name in OTHER_LIBRARIES:
        importlib.import_module(name)


def any_is_a_checkout() -> bool:
    """Return whether one of the libraries runs from its source folder, and so counts as own code.

    Own code that is imported goes into a model's hashes, so such a library is always imported.
    """
    packages = {name.partition(".")[0] for name in ("transformers", *OTHER_LIBRARIES)}
    specs = map(importlib.util.find_spec, packages)
    return any(spec and spec.origin and not is_installed(spec.origin) for spec in specs)


def imported_class(module: str, name: str) -> Any:
    """Return a library's class in a tuple, which is empty if its module is not imported.

    No object can be of a class that was never imported, so the check needs no import.
    """
    return (getattr(sys.modules[module], name),) if module in sys.modules else ()
