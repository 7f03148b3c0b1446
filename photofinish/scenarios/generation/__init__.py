"""The scenario of `photofinish generate`, which times a language model's prefill and decode.

Read it in this order:

1. `prepare.py` loads the model and its text once, and `variants.py` chooses what to run.
   `specs.py` holds the result, from which `plan.py` makes a job for each row.
2. `workload.py` runs a row in its worker. It has `engine.py` convert the model for its variant,
   from what `inspection.py` found, and scores it with `scoring.py`.
3. `quality.py` judges the row's outputs, and `figures.py` turns its times into tokens per second.

Tokens come from one of two loops. `loops.py` has their interface and Transformers' `generate`.
`static_loop.py` has the loop on a static cache, which runs a model through `causal.py` or `t5.py`.
That cache is in `attention.py`, and its GPU kernel in `attention_kernel.py`.
"""
