"""Device-side steps that GPU backends share: autotuning and graph capture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from photofinish.interfaces import Inputs

Forward = Callable[..., Sequence[torch.Tensor]]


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


@dataclass(frozen=True)
class Graph:
    """A captured forward pass. It holds `forward` because the graph points into its weights."""

    forward: Forward
    graph: torch.cuda.CUDAGraph
    buffers: Inputs
    outputs: Sequence[torch.Tensor]

    def __call__(self, inputs: Inputs) -> Sequence[torch.Tensor]:
        # The copy also casts and changes the layout, in one kernel.
        for name, buffer in self.buffers.items():
            buffer.copy_(inputs[name])
        self.graph.replay()
        return self.outputs


def capture(forward: Forward, buffers: Inputs) -> Graph:
    """`buffers` become the graph's inputs, so they are the caller's own and in their final form."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        autotune(forward, list(buffers.values()))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs = forward(*buffers.values())
    return Graph(forward, graph, buffers, outputs)
