"""Hashes what neither a model's weights nor its files show, such as its layers' settings.

A pickle would cover the same, but its bytes differ between processes and name photofinish's own
classes by their import paths.
"""

import contextlib
import functools
import hashlib
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from photofinish.loading.graph_models import OnnxFile

# Python fills these in by itself, at times with a path, a line number or a cache.
AUTOMATIC_ATTRIBUTES = {"__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def fingerprint(value: object, skipped: Iterable[torch.Tensor] = ()) -> str:
    """Hash a value the same way in every process. Only the shapes of `skipped` tensors count."""
    hasher = hashlib.sha256()
    seen: dict[int, object] = {id(each): each for each in skipped}
    left = [value]
    while left:
        item = left.pop()
        if type(item) in (type(None), bool, int, float, complex, str, bytes):
            hasher.update(repr(item).encode(errors="replace"))
        elif id(item) not in seen or type(item) is tuple:
            seen[id(item)] = item
            contents = list(_contents(item))
            hasher.update(f"{type(item).__name__} {len(contents)}".encode())
            left += contents
    return hasher.hexdigest()[:16]


def _contents(item: Any) -> Iterator[object]:
    if isinstance(item, torch.Tensor):
        plain = item.detach().cpu().to_dense().contiguous()
        plain = plain.dequantize() if plain.is_quantized else plain
        yield _hash(plain.view(-1).view(torch.uint8).numpy()), tuple(item.shape)
    elif isinstance(item, np.ndarray) and item.dtype.kind != "O":
        yield _hash(np.ascontiguousarray(item)), item.shape
    elif isinstance(item, GENERATORS):
        # An unseeded generator has another state in every process.
        return
    elif isinstance(item, OnnxFile):
        yield item.digest
    elif isinstance(item, torch.jit.ScriptModule):
        with contextlib.suppress(AttributeError, RuntimeError):
            code, constants = item.code_with_constants
            yield code, constants.const_mapping
        yield from item.children()
    elif isinstance(item, torch.fx.GraphModule):
        yield item.code, dict(item.named_children())
    elif isinstance(item, Mapping):
        yield from item.items()
    elif isinstance(item, set | frozenset):
        yield from sorted(map(fingerprint, item))
    elif isinstance(item, list | tuple):
        yield from item
    elif isinstance(item, type | FunctionType | CodeType | ModuleType):
        yield from _definition(item)
    elif isinstance(item, MethodType | staticmethod | classmethod):
        yield item.__func__, getattr(item, "__self__", None)
    elif isinstance(item, property):
        yield item.fget
    elif isinstance(item, functools.partial):
        yield item.func, item.args, item.keywords
    elif isinstance(item, torch.nn.Module):
        yield type(item), vars(item)
    else:
        # An object that cannot be pickled cannot reach a worker, so its type's name is enough.
        with contextlib.suppress(Exception):
            reduced = item.__reduce_ex__(4)
            yield reduced if isinstance(reduced, str) else reduced[1:3]


def _definition(item: Any) -> Iterator[object]:
    """Yield what identifies a class, function or module.

    The name is enough for one that a file defines, since files are hashed. Any other adds its body.
    """
    if isinstance(item, CodeType):
        yield item.co_code, item.co_consts, item.co_names
        return
    yield item.__name__
    if isinstance(item, ModuleType) or _is_importable(item):
        return
    if isinstance(item, type):
        yield (
            item.__bases__,
            {k: v for k, v in sorted(vars(item).items()) if k not in AUTOMATIC_ATTRIBUTES},
        )
        return
    used = {name: item.__globals__.get(name) for name in _names_in(item.__code__)}
    yield item.__code__, item.__defaults__, item.__kwdefaults__, used
    for cell in item.__closure__ or ():
        with contextlib.suppress(ValueError):
            yield cell.cell_contents


def _is_importable(item: Any) -> bool:
    found = None if item.__module__ == "__main__" else sys.modules.get(item.__module__)
    for name in item.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is item


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _names_in(inner)


def _hash(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()
