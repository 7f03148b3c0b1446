"""The tasks other than plain classification, each with its data, answers and metrics.

A task is one file here that defines `TASK`. These files run in the parent process too, so they do
not import PyTorch.
"""
