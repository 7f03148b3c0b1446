"""What estimating knows about each scenario. Only a worker imports this package.

Read `scenario.py` for the record that describes an estimated scenario, then `inference.py`,
`generation.py` or `training.py`, which each fill one in. `table.py` lists them. To estimate a
further scenario, add a file here and a line to that table.
"""
