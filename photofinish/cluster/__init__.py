"""Runs sweeps on Ray, with an agent on each GPU or node that measures whole groups of rows."""
