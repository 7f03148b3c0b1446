"""Reads files that PyTorch wrote, without running any code that is in them."""

import contextlib
import itertools
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from photofinish.errors import InputError, one_line
from photofinish.loading.model_files import existing_file

NESTED_UNDER = ("state_dict", "model_state_dict", "model", "net")


def read_saved(path: Path, allow_pickle: bool) -> Any:
    """Load a file from safetensors or `torch.save`.

    Return None if that needs unpickling and `allow_pickle` is off.
    """
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except Exception as error:
        refused = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error).upper()
        if refused and not allow_pickle:
            return None
        cause = one_line(error, 120) if allow_pickle else type(error).__name__
        cure = "give a whole file from torch.save or safetensors"
        if allow_pickle:
            cure += ", with the classes that it needs importable from its folder"
        raise InputError(f"cannot read {path.name} ({cause}); {cure}") from error


def read_weights(name: str, allow_pickle: bool) -> dict[str, torch.Tensor]:
    found = read_saved(existing_file(name), allow_pickle)
    if found is None:
        raise InputError(
            f"{name} holds pickled objects, and loading those can run any code; save the weights "
            "alone, with torch.save(model.state_dict(), ...), or add --allow-pickle if you trust it"
        )
    if isinstance(found, Mapping):
        nested = (found.get(key) for key in NESTED_UNDER)
        found = next((each for each in nested if isinstance(each, Mapping | nn.Module)), found)
    if isinstance(found, nn.Module):
        found = found.state_dict()
    if not isinstance(found, Mapping) or not any(map(torch.is_tensor, found.values())):
        raise InputError(
            f"{name} holds no state dict; save one with torch.save(model.state_dict())"
        )
    return {str(key): value for key, value in found.items() if torch.is_tensor(value)}


def head_width(name: str | None, allow_pickle: bool) -> int | None:
    """Return the number of classes in a checkpoint: 0 if it has no head, None if `name` is None."""
    if name is None:
        return None
    weights = _unwrapped(read_weights(name, allow_pickle))
    heads = (key for key in weights if re.fullmatch(r"(fc|heads?|classifier)\b.*weight", key))
    last = max((key for key in heads if weights[key].dim() > 1), default=None)
    return len(weights[last]) if last else 0


def _unwrapped(named: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the prefix that DataParallel, torch.compile or a trainer put before every key."""
    levels = zip(*(key.split(".")[:-1] for key in named), strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda parts: len(set(parts)) == 1, levels))
    return {key.split(".", shared)[-1]: each for key, each in named.items()}


def load_weights(module: nn.Module, name: str, allow_pickle: bool) -> None:
    """Load a file of weights, which must fill every weight of the module and have no others."""
    own, given = module.state_dict(), read_weights(name, allow_pickle)
    if own.keys().isdisjoint(given):
        plain = _unwrapped({key: key for key in own})
        given = {plain.get(key, key): each for key, each in _unwrapped(given).items()}
    # Safetensors stores a tied weight under one of its names.
    filled = {own[key].data_ptr() for key in given.keys() & own}
    faults = {
        "lacks": [
            key
            for key, each in own.items()
            if each.data_ptr() not in filled and not key.endswith("num_batches_tracked")
        ],
        "has no place for": [key for key in given if key not in own],
        "has another shape for": [k for k in given if k in own and own[k].shape != given[k].shape],
    }
    if found := [
        f"{fault} {len(keys)}, such as {keys[0]}" for fault, keys in faults.items() if keys
    ]:
        raise InputError(
            f"of the model's weights, {name} {', and '.join(found)}; "
            "build the model as it was when these were saved"
        )
    module.load_state_dict(given, strict=False)


@contextlib.contextmanager
def refusing_pickles(path: Path) -> Iterator[None]:
    """Within this block, raise an `InputError` if a pickle names any class or function.

    This guards loaders that unpickle with no way to turn that off. A pickle can only run what it
    names.
    """
    active = True

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if active and event == "pickle.find_class":
            raise InputError(
                f"{path.name} holds a pickled {'.'.join(arguments)}, and loading that can run any "
                "code; add --allow-pickle if you trust the file, or give the model as "
                "file.py:function"
            )

    sys.addaudithook(refuse)
    try:
        yield
    finally:
        active = False
