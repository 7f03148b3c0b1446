"""The scenario of `photofinish capacity`: the traffic that one machine holds within a p99 limit.

It starts from the rows of `photofinish run`, and serves their exports. Read `scenario.py` and
`search.py` first. `candidates.py` lists the settings to try, `simulation.py` predicts what each
holds, and `rate_search.py` measures that. `exports.py` and `pool.py` start the instances of
`instance.py`, and `load.py` sends them traffic. `application.py` adds Ray Serve to an export.
"""
