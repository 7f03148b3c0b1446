"""Time a model in eager mode with a clock that is not photofinish's."""

import itertools

import torch
from torch.utils.benchmark import Timer

from benchmarks.plain_gpu import model_and_inputs


class OtherClock:
    """Times with torch.utils.benchmark on a CPU and with CUDA events on a GPU, turn by turn."""

    def __init__(self, name: str, batch_size: int, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._module, batches = model_and_inputs(name, batch_size, device)
        self._batches = itertools.cycle(batches)
        self._time = self._events if device == "cuda" else self._timer

    def warm_up(self, calls: int | None = None) -> float:
        return self.timing(2, 1)[0]

    @torch.inference_mode()
    def timing(self, dropped: int, calls: int) -> list[float]:
        return [self._time() for _ in range(dropped + calls)][dropped:]

    def _timer(self) -> float:
        names = {"module": self._module, "batch": next(self._batches)}
        timer = Timer("module(**batch)", globals=names, num_threads=torch.get_num_threads())
        return timer.timeit(1).median * 1e3

    def _events(self) -> float:
        batch = next(self._batches)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._module(**batch)
        end.record()
        end.synchronize()
        return start.elapsed_time(end)
