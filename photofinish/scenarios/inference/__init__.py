"""The scenario of `photofinish run`: one forward pass over a batch.

Read `scenario.py`, `prepare.py`, `plan.py` and `workload.py`, in that order. `behaviour.py` tries
the model as the user gave it, with the help of `reference.py` and `padding.py`. `frozen.py` finds
what a trace freezes. `export_files.py` writes the winner out, and `export_check.py` checks it.
"""
