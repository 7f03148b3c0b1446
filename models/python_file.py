"""A user's own model: `file.py:function`, which returns a module or a `Model`."""

import dataclasses

from torch import nn

from photofinish import InputError, Model, ModelRequest, register_model
from photofinish.loading import libraries
from photofinish.loading.adapters import from_module
from photofinish.loading.user_files import is_function, load_function, refusing_exit
from photofinish.processes import hub_kernels


def preload(name: str) -> None:
    libraries.import_all()


@register_model(
    "FILE.py:FUNCTION",
    "your own function, which returns an nn.Module or a photofinish.Model",
    matches=is_function,
)
def from_file(request: ModelRequest) -> Model:
    with refusing_exit(request.name), hub_kernels.allowed(request.trust_remote_code):
        made = load_function(request.name, "builds the model")()
    if isinstance(made, Model):
        random_weights = made.random_weights or request.random_weights
        return dataclasses.replace(made, random_weights=random_weights)
    module, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{request.name} returns {type(module).__name__}; "
            "return an nn.Module, a pair of one and its inputs, or a photofinish.Model"
        )
    return from_module(module, request, inputs)
