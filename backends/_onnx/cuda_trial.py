"""Times one set of the CUDA provider's options. This file is a program of its own.

Some options make cuDNN work for many minutes on some models, and only a process can be stopped.
Usage: cuda_trial.py MODEL INPUTS.npz OPTIONS_JSON SECONDS RESULT.npz
"""

import json
import signal
import sys
import time

import numpy as np
import onnxruntime as ort
import torch  # noqa: F401  (It loads the CUDA libraries that the rows use.)

WARM_UP_CALLS, TIMED_CALLS = 3, 20


def main(model: str, inputs: str, options_json: str, limit_s: str, result: str) -> None:
    # The alarm also ends this process if its parent is killed.
    signal.alarm(int(limit_s))
    arrays, settings, options = (
        dict(np.load(inputs)),
        json.loads(options_json),
        ort.SessionOptions(),
    )
    options.add_free_dimension_override_by_name("batch", len(next(iter(arrays.values()))))
    providers = [("CUDAExecutionProvider", settings)]
    session = ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
    binding, gpu = session.io_binding(), settings["device_id"]
    for each in session.get_inputs():
        value = ort.OrtValue.ortvalue_from_numpy(arrays[each.name], "cuda", gpu)
        binding.bind_ortvalue_input(each.name, value)
    for each in session.get_outputs():
        binding.bind_output(each.name, "cuda", gpu)
    times_ms = []
    for _ in range(WARM_UP_CALLS + TIMED_CALLS):
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        times_ms.append((time.perf_counter() - start) * 1e3)
    # Other builds may share the GPU, and they can only make a call slower.
    np.savez(result, ms=min(times_ms[WARM_UP_CALLS:]), output=binding.copy_outputs_to_cpu()[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
