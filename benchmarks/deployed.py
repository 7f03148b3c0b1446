"""Compare a GPU row's latency with its export's, and its energy with the GPU's power sensor.

An export copies its inputs and outputs to and from the host, so the row times those copies too.
"""

import statistics
import subprocess
import sys

from benchmarks.harness import finish, fixed_shape, measured
from photofinish.request import Origin, Request
from photofinish.runs.export import export
from photofinish.runs.server import start_server
from photofinish.storage import cache

VARIANTS = ("cudagraph-fp16", "compile-fp8")
BATCH_SIZE = 64
SCRIPT = """
import time, predict, pynvml
batch = predict.inputs_of(["A fine film, and not too long."] * predict.BATCH_SIZE)
model = predict.load(batch)
pynvml.nvmlInit()
gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{predict.torch.cuda.get_device_properties(0).uuid}")
end = time.perf_counter() + 3
while (start := time.perf_counter()) < end:
    model(batch)
    print((time.perf_counter() - start) * 1e3)
print(pynvml.nvmlDeviceGetPowerUsage(gpu) / 1e3)
"""


def main() -> None:
    request = Request(
        models=("bert",),
        input_shape=fixed_shape("bert"),
        random_weights=True,
        backends=VARIANTS,
        batch_sizes=(BATCH_SIZE,),
        devices=("cuda",),
        include_transfers=True,
    )
    lines = []
    with start_server() as server, cache.scratch() as folder:
        results = measured(server, request, folder / "run.json", finals=False)
        for row in results.rows[1:]:
            origin = Origin(results=results, path=folder / "run.json")
            export(row, origin, folder / row.backend, False, server)
            output = subprocess.check_output(
                [sys.executable, "-c", SCRIPT], cwd=folder / row.backend
            )
            *samples_ms, watts = map(float, output.split())
            row_ms, export_ms = row.latency_ms.median, statistics.median(samples_ms)
            row_watts = row.energy_j * row.throughput
            met = export_ms <= 1.1 * row_ms and abs(row_watts / watts - 1) <= 0.15
            cells = [f"{row_ms:.2f}", f"{export_ms:.2f}", f"{row_watts:.0f}", f"{watts:.0f}"]
            lines.append([row.backend, *cells, met])
    finish(["BERT, batch 64", "row ms", "export ms", "row W", "power sensor W"], lines)


if __name__ == "__main__":
    main()
