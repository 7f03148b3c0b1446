"""Measures rows, in the same way for every scenario.

A scenario describes each row as a `Job` (`jobs.py`). From there, read in this order:

1. `schedule.py` takes the jobs group by group, and adds the finals and the profiles.
2. `paired_group.py` takes one row through its steps: build, score, time and judge.
3. `runner.py` is the worker's side of those steps, which the parent reaches through `calls.py`.
4. A row is timed in `rounds.py`, where it takes turns with its baseline. The clock is `clock.py`.
5. A row is judged in `judging.py`, by the `judge` function that its scenario put in the job.
   For inference that is `quality/check.py`. Whether the row is also within the user's limits, and
   so can win, is decided in `results/ranking.py`.

The other files each supply one figure or service: `memory.py`, `telemetry.py`, `splits.py`,
`ceilings.py`, `yardstick.py`, `diagnosis.py`, `profiling.py`, `outputs.py` and `progress.py`.
"""
