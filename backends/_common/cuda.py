"""Steps that the GPU backends share: a stream, autotuning, buffers and CUDA graph capture.

The source of most of these functions is pasted into exports (see `loaders.py`), where they can use
only torch and each other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from photofinish.errors import Unavailable, is_out_of_memory, one_line
from photofinish.interfaces import Function, Inputs, Step

Forward = Callable[..., Sequence[torch.Tensor]]
# Runtimes allow TF32 on any GPU, but those before Ampere have none.
TF32_CAPABILITY = (8, 0)


def has_tf32(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= TF32_CAPABILITY


def own_stream() -> torch.cuda.Stream:
    """Move this worker off the default stream, which cannot be captured, and return the new one.

    Copies, kernels and replays then share one stream, so none has to wait for another.
    """
    if torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
    return torch.cuda.current_stream()


def autotune(forward: Forward, tensors: Sequence[torch.Tensor]) -> None:
    """Let cuDNN and the JIT choose their kernels.

    Their trials take whatever memory is free. A run does not need that memory, so the peak is reset
    afterwards.
    """
    torch.backends.cudnn.benchmark = True
    for _ in range(3):
        forward(*tensors)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def buffers_like(example: Inputs, dtype: torch.dtype | None = None) -> Inputs:
    """Return copies of the tensors, with the floating-point ones cast to `dtype` if it is given."""
    return {
        name: tensor.to(dtype=dtype if tensor.is_floating_point() else None, copy=True)
        for name, tensor in example.items()
    }


@dataclass(frozen=True)
class Graph:
    """A captured forward pass. It keeps `owner` alive because the graph points into its weights."""

    owner: object
    replay: Callable[[], object]
    buffers: Inputs
    outputs: Sequence[torch.Tensor]

    def __call__(self, inputs: Inputs) -> Sequence[torch.Tensor]:
        # The copy also casts and changes the layout, in one kernel.
        for name, buffer in self.buffers.items():
            buffer.copy_(inputs[name])
        self.replay()
        return self.outputs


def capture(forward: Forward, buffers: Inputs) -> Graph:
    """Capture a forward pass as a CUDA graph.

    `buffers` become the graph's inputs, so they must be private copies in their final type and
    layout.
    """
    stream = own_stream()
    autotune(forward, list(buffers.values()))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs = forward(*buffers.values())
    return Graph(forward, graph.replay, buffers, outputs)


def per_shape(make: Callable[[Inputs], Function], examples: Sequence[Inputs] = ()) -> Function:
    """Return a function that calls `make` once for each shape of its inputs, and runs the result.

    That is done at once for the shapes of the `examples`, in their order.
    """
    made: dict[torch.Size, Function] = {}

    def call(inputs: Inputs) -> Sequence[torch.Tensor]:
        shape = next(iter(inputs.values())).shape
        if shape not in made:
            made[shape] = make(inputs)
        return made[shape](inputs)

    for example in examples:
        call(example)
    return call


def replayed(step: Step) -> Step:
    """Capture a step as a CUDA graph, and return a function that replays it.

    The step must have run once, and its inputs and state must stay at the same addresses.
    """
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            output = step()
    except RuntimeError as error:
        if is_out_of_memory(error) or "captur" not in str(error):
            raise
        raise Unavailable(f"its step cannot be a CUDA graph ({one_line(error, 150)})") from error

    def replay() -> torch.Tensor:
        graph.replay()
        return output

    return replay
