"""Measures rows, in the same way for every scenario.

A scenario describes each row as a `Job` (`jobs.py`). From there, read in this order:

1. `schedule.py` takes the jobs group by group, and then holds the finals (`finals.py`).
2. `paired_group.py` loads a group's rows together, and turns failures into statuses.
3. `row_loader.py` takes one row through its steps: build, load, score, judge and warm up.
   `runner.py` is the worker's side of those steps, which the parent reaches through `calls.py`.
4. The loaded rows are timed in `shared_rounds.py`. They take turns as `rounds.py` says, and the
   clock is `clock.py`.
5. A row is judged in `judging.py`, by the `judge` function that its scenario put in the job.
   For inference that is `quality/check.py`. Whether the row is also within the user's limits, and
   so can win, is decided in `results/ranking.py`.

`options.py` says how long to measure. `builds.py` and `score_once.py` save time on building and
scoring. The other files each supply one figure or service: `memory.py`, `telemetry.py`,
`splits.py`, `ceilings.py`, `yardstick.py`, `diagnosis.py`, `profiling.py`, `outputs.py` and
`progress.py`.
"""
