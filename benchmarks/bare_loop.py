"""Compare a training row with a plain loop on the same model, and with the sum of its phases."""

import itertools
import os
import time
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks.harness import device_parser, finish, planned
from benchmarks.plain_gpu import model_and_inputs
from photofinish.measure import rounds
from photofinish.measure.jobs import Job, Timed
from photofinish.measure.options import MeasureOptions
from photofinish.processes.remote import Call
from photofinish.processes.worker import ForkServer
from photofinish.report.text import figure
from photofinish.request import Request
from photofinish.results import stats
from photofinish.runs.server import start_server
from photofinish.storage import cache

ROUNDS, TURN_MS = 10, 600
# By default glibc returns freed pages in some processes and not in others, which changes the time
# of a step on a CPU by up to a sixth.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


class PlainLoop:
    """A training loop with no timing inside, which waits for the device only between turns."""

    def __init__(
        self, name: str, batch_size: int, device: str, precision: str, threads: int
    ) -> None:
        torch.set_num_threads(threads)
        self._module, batches = model_and_inputs(name, batch_size, "cpu")
        self._module.to(device).train().requires_grad_(True)
        self._optimizer = torch.optim.AdamW(self._module.parameters(), lr=1e-4)
        self._device, self._mixed = device, precision == "bf16"
        self._targets = torch.arange(batch_size, device=device) % 2
        if device == "cuda":
            batches = [{key: each.pin_memory() for key, each in b.items()} for b in batches]
        self._batches = itertools.cycle(batches)

    def step_ms(self, steps: int) -> float:
        self._run(2)
        start = time.perf_counter()
        self._run(steps)
        return (time.perf_counter() - start) * 1e3 / steps

    def _run(self, steps: int) -> None:
        for batch in itertools.islice(self._batches, steps):
            inputs = {key: each.to(self._device, non_blocking=True) for key, each in batch.items()}
            with torch.autocast(self._device, torch.bfloat16, enabled=self._mixed):
                outputs = self._module(**inputs)
                loss = functional.cross_entropy(getattr(outputs, "logits", outputs), self._targets)
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        loss.item()


def check(server: ForkServer, job: Job, folder: Path) -> list[object]:
    """Time the row and the loop in turns, and return their line of the table."""
    row, timeout_s = job.row, MeasureOptions.timeout_s
    ours = rounds.load(server, job, server.call(job.build), timeout_s)
    with ours, server.spawn(timeout_s) as loop:
        ours.ask("score", timeout_s, folder / row.id)
        runner = rounds.warm(ours)
        settings = (row.model, row.batch_size, row.device, row.params["precision"], job.threads)
        loop.keep(Call("benchmarks.bare_loop:PlainLoop", settings))
        steps, own_ms, loop_ms = max(int(TURN_MS / runner.call_ms), 2), [], []
        for _ in range(ROUNDS):
            with loop.awake():
                loop_ms.append([loop.ask("step_ms", steps)])
            with ours.awake():
                own_ms.append(ours.ask("timing", runner.dropped, steps))
        with ours.awake():
            timed = Timed(own_ms, ours.ask("gaps"))
    step_ms, pace = stats.latency(own_ms).median, stats.paired_speedup(loop_ms, own_ms)
    summed = sum(job.figures(row, timed, None).phases_ms.values()) / step_ms
    return [
        f"{row.model}, {row.batch_size}",
        row.backend,
        figure(step_ms),
        f"{pace.value:.3f} ({pace.low:.3f}–{pace.high:.3f})",
        f"{summed:.3f}",
        abs(pace.value - 1) <= 0.02 and abs(summed - 1) <= 0.03,
    ]


def main() -> None:
    device, lines = device_parser(__doc__).parse_args().device, []
    os.environ.update(STEADY_HEAP if device == "cpu" else {})
    cases = {"resnet50": 128, "bert": 128} if device == "cuda" else {"cnn": 16}
    with start_server() as server, cache.scratch() as folder:
        for model, batch_size in cases.items():
            request = Request(
                models=(model,),
                precisions=("bf16",) if device == "cuda" else None,
                batch_sizes=(batch_size,),
                devices=(device,),
                random_weights=True,
                scenario="training",
            )
            with planned(server, request) as jobs:
                lines += [check(server, job, folder) for job in jobs]
    finish(["model, batch", "variant", "ms", "throughput ÷ the loop's", "phases ÷ step"], lines)


if __name__ == "__main__":
    main()
