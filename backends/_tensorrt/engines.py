"""Loads and runs TensorRT engines. Exports hold the source of all that is defined here."""

import functools
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from photofinish.interfaces import Function, Inputs

from .._common.cuda import buffers_like, capture, own_stream, per_shape


@functools.cache
def logger(runtime: str) -> Any:
    """Return the one logger of this process, since TensorRT keeps the first that it is given."""
    base: Any = importlib.import_module(runtime).ILogger

    class Log(base):
        def __init__(self) -> None:
            base.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(base.Severity.ERROR):
                self.errors.append(message.replace("OutOfMemory", "out of memory"))

    return Log()


def checked(runtime: str, answer: Any) -> Any:
    """Raise the logged errors if a call failed. TensorRT itself only returns None or False."""
    if answer is None or answer is False:
        raise RuntimeError(f"the engine does not run: {'; '.join(logger(runtime).errors)}")
    return answer


class Context:
    """One profile of an engine. It runs on PyTorch's stream, and reads tensors without a copy.

    It writes into tensors of its own. An engine may list its tensors in any order, so `outputs`
    names them in the model's order.
    """

    def __init__(
        self, runtime: str, engine: Any, profile: int, example: Inputs, outputs: Sequence[str]
    ) -> None:
        trt, self._checked = importlib.import_module(runtime), functools.partial(checked, runtime)
        self._context = context = self._checked(engine.create_execution_context())
        self._checked(context.set_optimization_profile_async(profile, own_stream().cuda_stream))
        names = [engine.get_tensor_name(each) for each in range(engine.num_io_tensors)]
        # An export leaves out inputs that the model does not use.
        self._input_indices = {name: i for i, name in enumerate(example) if name in names}
        for name in self._input_indices:
            self._checked(context.set_input_shape(name, tuple(example[name].shape)))
        device = next(iter(example.values())).device
        self._outputs = []
        for name in outputs:
            kind = trt.nptype(engine.get_tensor_dtype(name))
            blank = np.zeros(tuple(context.get_tensor_shape(name)), kind)
            self._outputs.append(tensor := torch.tensor(blank, device=device))
            self._checked(context.set_tensor_address(name, tensor.data_ptr()))

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        for name, index in self._input_indices.items():
            self._context.set_tensor_address(name, tensors[index].data_ptr())
        self._checked(self._context.execute_async_v3(torch.cuda.current_stream().cuda_stream))
        return self._outputs


def open_engine(
    runtime: str,
    file: Path,
    examples: Sequence[Inputs],
    outputs: Sequence[str],
    profiles: list[list[int]],
    cuda_graph: bool,
) -> Function:
    """Return a function that runs each batch in the profile that has its first input's shape."""
    loader = importlib.import_module(runtime).Runtime(logger(runtime))
    # The loader must outlive its engine.
    held = loader, checked(runtime, loader.deserialize_cuda_engine(file.read_bytes()))

    def for_shape(example: Inputs) -> Function:
        if (shape := list(next(iter(example.values())).shape)) not in profiles:
            raise ValueError(f"this engine takes a shape of at most {profiles[-1]}, not {shape}")
        context = Context(runtime, held[1], profiles.index(shape), example, outputs)
        if cuda_graph:
            return capture(context, buffers_like(example))
        return lambda inputs: context(*[inputs[name] for name in example])

    return per_shape(for_shape, examples)
