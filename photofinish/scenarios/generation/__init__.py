"""The scenario of `photofinish generate`, which times a language model's prefill and decode.

Read it in this order:

1. `prepare.py` loads the model, its text and any prompts once, and `variants.py` chooses what to
   run. `specs.py` holds the result, from which `plan.py` makes a job for each row.
2. `workload.py` runs a row in its worker, and scores it with `scoring.py`. With the user's own
   prompts, `prompted.py` takes its place.
3. `quality.py` judges the row's outputs, and `figures.py` turns its times into tokens per second.
4. `export_files.py` writes a winner as a folder, and `export_check.py` checks that folder.

Tokens come from one of three loops. `loops.py` has their interface and Transformers' `generate`.
`static_loop.py` has the loop on a static cache, which runs a model through `causal.py` or `t5.py`.
That cache is in `attention.py`, and its GPU kernel in `attention_kernel.py`. For both loops,
`conversion.py` converts the model from what `inspection.py` found. `engines.py` builds and runs an
engine, which brings its own loop.
"""
