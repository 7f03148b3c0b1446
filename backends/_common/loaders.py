"""Writes an export's loader, by pasting the source of the functions that a row was timed with."""

import inspect
import shutil
import textwrap
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from photofinish import Target
from photofinish.loading import pickling

from .._torch.modules import MODULE_FILE
from . import cuda

CAPTURE = (cuda.own_stream, cuda.autotune, cuda.Graph, cuda.capture, cuda.per_shape)
CALL_MODULE = "return lambda inputs: module(*inputs.values())"


def copy_files(source: Path, folder: Path, *names: str) -> None:
    for name in names:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)


def any_batch(target: Target) -> str:
    """Return the line that lets an export run short batches as they are.

    A model of one shape keeps its full batches, since its answers may depend on their size.
    """
    return "ANY_BATCH = True\n" if target.free_axes and target.batch_size > 1 else ""


def torch_loader(target: Target, body: str, *helpers: Any) -> str:
    """Return the source of a loader for a backend that runs on torch tensors.

    `body` is source that sees the first batch as `tensors`, by name, and returns a function of such
    a batch. The source of each of the `helpers` is pasted in before it.
    """
    sources = "".join(f"{inspect.getsource(helper)}\n\n" for helper in helpers)
    imports = "from dataclasses import dataclass\n" if "@dataclass" in sources else ""
    return f"""
import torch
{imports}
DEVICE = "{target.device.type}"


{sources}def open_model(tensors):
{textwrap.indent(inspect.cleandoc(body), "    ")}


@torch.inference_mode()
def load(example):
    def on_device(inputs):
        return {{name: torch.as_tensor(array, device=DEVICE) for name, array in inputs.items()}}

    @torch.inference_mode()
    def run(inputs):
        outputs = function(on_device(inputs))
        return [(t.float() if t.is_floating_point() else t).cpu().numpy() for t in outputs]

    torch.set_num_threads(THREADS)
    function = open_model(on_device(example))
    return run
"""


def module_loader(artifact: Path, target: Target, folder: Path, body: str, *helpers: Any) -> str:
    """Store the module with its own code in `folder`, and return the source of its loader.

    `body` is as for `torch_loader`, and also sees the loaded `module`.
    """
    module = torch.load(artifact / MODULE_FILE, map_location="cpu", weights_only=False)
    with pickling.own_code_included():
        pickling.save(module, folder / MODULE_FILE)
    opening = f"""
        module = torch.load(HERE / "{MODULE_FILE}", map_location=DEVICE, weights_only=False)
        module = module.to(DEVICE)
    """
    source = torch_loader(
        target, f"\n{inspect.cleandoc(opening)}\n{inspect.cleandoc(body)}", *helpers
    )
    if any(type(each).__module__.startswith("transformers.") for each in module.modules()):
        from photofinish.loading import attention_masks as masks

        source += source_of(masks)
    return source


def source_of(module: ModuleType) -> str:
    """Return the source of a whole file to paste, without its docstring."""
    return "\n" + inspect.getsource(module).removeprefix(f'"""{module.__doc__}"""')
