"""The scenario of `photofinish train`, which times and diagnoses one training step.

Read it in this order:

1. `recipes.py` has the variants of a step.
2. `prepare.py` builds the model once, and `training_setup.py` adds the data (`batches.py`), the
   loss and the optimizer (`objective.py`). A Python caller's own come through `live_objects.py`.
   `specs.py` holds the result, from which `plan.py` makes a job for each row.
3. `workload.py` runs a row in its worker, and `step.py` is the step itself.
4. `figures.py` judges the row's losses and computes its figures. `remedies.py` says what to try
   against its bottleneck.

For DDP and FSDP, `launch.py` starts the ranks and `distributed.py` keeps them in step.
"""
