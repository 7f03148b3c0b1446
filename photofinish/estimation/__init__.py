"""Predicts the memory and time of a step from a run on fake tensors.

The parent's side is `estimator.py`, which sweeps the cases and makes the rows. It asks a worker
for traces through `tracing_worker.py` and `calls.py`; `trace.py` holds the values that they pass.

In the worker, `weightless_model.py` builds the model as its scenario says. All that differs between
scenarios is in `scenarios/`. A step runs on a `fake_model.py` copy, while `memory_tracker.py`
records its allocations and `operators.py` its work. `fake_gpu.py`, `attention.py` and `values.py`
make it take the path that it would take on a real GPU.

Back in the parent, `allocator.py` turns a trace into peak memory, `sharding.py` into one rank's
share, `largest_batch.py` into the largest batch that fits, and `roofline.py` into time, from the
data sheets in `gpus.py` or from the measurements of `operator_times.py`.
"""
