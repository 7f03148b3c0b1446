"""Device-side steps that GPU backends share: a stream, autotuning, buffers and graph capture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from photofinish.errors import Unavailable, is_out_of_memory, one_line
from photofinish.interfaces import Inputs, Step

Forward = Callable[..., Sequence[torch.Tensor]]
# Runtimes allow TF32 on any GPU, but those before Ampere have none.
TF32_CAPABILITY = (8, 0)


def has_tf32(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= TF32_CAPABILITY


def own_stream() -> torch.cuda.Stream:
    """Moves this worker off the default stream, which cannot be captured.

    Copies, kernels and replays then share one stream, so none has to wait for another.
    """
    if torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
    return torch.cuda.current_stream()


def autotune(forward: Forward, tensors: Sequence[torch.Tensor]) -> None:
    """Lets cuDNN and the JIT choose their kernels.

    The trials take whatever memory is free and a run does not need it, so it is not counted.
    """
    torch.backends.cudnn.benchmark = True
    for _ in range(3):
        forward(*tensors)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def buffers_like(example: Inputs, dtype: torch.dtype | None = None) -> Inputs:
    """Copies, of which the floating-point ones take `dtype` if it is given."""
    return {
        name: tensor.to(dtype=dtype if tensor.is_floating_point() else None, copy=True)
        for name, tensor in example.items()
    }


@dataclass(frozen=True)
class Graph:
    """A captured forward pass. It holds `owner` because the graph points into its weights."""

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
    """`buffers` become the graph's inputs, so they are the caller's own and in their final form."""
    stream = own_stream()
    autotune(forward, list(buffers.values()))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs = forward(*buffers.values())
    return Graph(forward, graph.replay, buffers, outputs)


def replayed(step: Step) -> Step:
    """For a step that has run once, and whose inputs and state stay in place."""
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
