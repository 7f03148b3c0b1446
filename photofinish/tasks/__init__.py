"""What a model's outputs mean, where they are not one class: each task's data, answers and metrics.

A task is one file here that defines `TASK`. These files run in the parent process too, so they do
not import PyTorch.
"""
