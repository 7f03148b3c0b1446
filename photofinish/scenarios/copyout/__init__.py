"""The scenario of `photofinish copyout`, which times FSDP's copy after an all-gather.

Read it in this order:

1. `layouts.py` describes the gathered buffers, and `prepare.py` chooses those of a request.
2. `plan.py` makes a job for each layout and method, and judges its outputs.
3. `workload.py` runs a row in its worker, and holds the methods that PyTorch offers.
4. `kernel.py` is the method that does the whole copy in one Triton launch.
"""
